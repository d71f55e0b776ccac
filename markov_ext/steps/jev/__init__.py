"""Typed questions for a Jev decision model."""
