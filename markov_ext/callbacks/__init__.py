"""Listeners that send events to a file, a terminal or a service."""
