"""The http_request step."""
