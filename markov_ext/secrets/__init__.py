"""Masks secrets in output, and keeps them out of the store."""
