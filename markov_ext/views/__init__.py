"""Presents stored and live runs."""
