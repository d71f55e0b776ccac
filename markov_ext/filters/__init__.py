"""Template filters that are not part of the core."""
