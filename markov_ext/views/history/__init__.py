"""A stored run as a tree of masked nodes."""
