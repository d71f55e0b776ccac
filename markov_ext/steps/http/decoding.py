"""Converts the headers and body of a reply into JSON values without losing data."""

import contextlib

from markov import Json, parse_json
from markov_ext.steps.http.encoding import JSON_TYPE_PATTERN, get_text_charset
lazy from markov_ext.http_client.client import Reply


def decode_headers(reply: Reply) -> dict[str, str]:
    """Return the headers by lower-case name, with repeated values joined by commas."""
    headers: dict[str, str] = {}
    for name, raw_value in reply.headers.raw_items():
        key = name.lower()
        value = raw_value.encode("latin-1").decode(errors="surrogateescape").strip()  # http.client decodes Latin-1.
        headers[key] = f"{headers[key]}, {value}" if key in headers else value
    return headers


def decode_body(data: bytes, content_type: str) -> Json:
    """Return the parsed value if `data` is JSON, and otherwise its text."""
    text = decode_text(data, content_type)
    document = text.removeprefix("\ufeff")
    value = parse_json_losslessly(document, is_declared_json=bool(JSON_TYPE_PATTERN.search(content_type)))
    return text if value is document else value


def decode_text(data: bytes, content_type: str) -> str:
    """Decode a textual type by its charset. The fallback is UTF-8 with surrogateescape, which preserves every byte."""
    if charset := get_text_charset(content_type):
        with contextlib.suppress(LookupError, ValueError):
            return data.decode(charset).removeprefix("\ufeff")
    return data.decode(errors="surrogateescape")


def parse_json_losslessly(text: str, is_declared_json: bool = False) -> Json:
    """Parse `text` as JSON, or return it unchanged if it is invalid.

    Unless `is_declared_json`, a float that does not round-trip, such as the version 1.10, also remains a string.
    """
    try:
        value = parse_json(text)
    except ValueError:
        return text
    if isinstance(value, float) and not is_declared_json and repr(float(value)) != text.strip():
        return text
    return value
