"""Lint, syntax hints and the JSON Schema."""
