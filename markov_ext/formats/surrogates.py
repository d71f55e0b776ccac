"""Detects and replaces lone surrogates, which represent invalid UTF-8 bytes and which strict JSON parsers reject."""

import json
import re

from markov import Json, to_json

SURROGATE = re.compile(r"[\ud800-\udfff]")


def has_surrogates(value: Json) -> bool:
    return SURROGATE.search(to_json(value)) is not None


def replace_surrogates(value: Json) -> Json:
    """Replace each lone surrogate in `value` with U+FFFD, as Go's JSON encoder does for an invalid byte."""
    text, count = SURROGATE.subn("\ufffd", to_json(value))
    return json.loads(text) if count else value
