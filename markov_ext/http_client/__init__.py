"""The HTTP client that steps and callbacks share."""
