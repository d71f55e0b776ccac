"""Compatibility with the stores of Go Markov."""
