"""Executes workflows without side effects."""
