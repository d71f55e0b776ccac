"""Step types that are not part of the core."""
