r"""The syntax of the references that replace input secrets in stored JSON.

A reference is `<secret:LABEL[;encoding][;from:to][;number]>`, with its `<` written as `\u003C`. No JSON encoder writes
that escape, which distinguishes a reference from the same text printed by a step.

A label is `VARIABLE[.path]`. The variable begins with `$` if it is an inherited environment variable, and with
`workflow/` if it is a workflow's default. The path contains `.~` if the secret is embedded in a non-secret variable.
"""

import json
import os
import re
from collections.abc import Iterator

from markov import Json, Struct

INHERITED_PREFIX = "$"
EMBEDDED_MARKER = ".~"  # `escape_name` encodes both characters, so no key contains it
ESCAPED_BRACKET = "\\u003C"
NUMBER_REFERENCE = r'"\\u003Csecret:([^>"]+);number>"'
# Also matches an escaped backslash, with no groups, so that the second backslash cannot start a match.
STORED_REFERENCE = r'\\(?:\\|u003Csecret:([^>"]+?)(?:;([0-9]+):([0-9]+))?>)'


class Reference(Struct):
    """One reference in stored JSON."""

    label: str
    encoding: str  # includes the slice, if any; empty for the secret's exact text
    keys: tuple[str, ...]  # the JSON path of the string that contains the reference
    is_whole: bool  # whether the reference is the entire string


def get_label_variable(label: str) -> str:
    """Return the variable part of `label`, still escaped and with its prefix."""
    return re.split("[.;]", label, maxsplit=1)[0]


def get_secret_name(label: str) -> str:
    """Return the name of the variable in `label` as the user wrote it."""
    name = re.sub(r"%([0-9a-f]+)%", lambda match: chr(int(match[1], 16)), get_label_variable(label))
    return name.rpartition("/")[2].removeprefix(INHERITED_PREFIX)


def is_inherited(label: str) -> bool:
    return label.startswith(INHERITED_PREFIX)


def iterate_references(stored_json: str) -> Iterator[Reference]:
    """Yield the references in the keys and the values of `stored_json`."""
    if ESCAPED_BRACKET not in stored_json:
        return
    delimiter = os.urandom(16).hex()

    def delimit_reference(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        return delimiter + match[0].removeprefix(f"{ESCAPED_BRACKET}secret:").removesuffix(">") + delimiter

    document = json.loads(re.sub(STORED_REFERENCE, delimit_reference, stored_json))
    pending: list[tuple[tuple[str, ...], Json]] = [((), document)]
    while pending:
        keys, value = pending.pop()
        if isinstance(value, dict):
            pending += [((*keys, key), part) for key, item in value.items() for part in (key, item)]
        elif isinstance(value, list):
            pending += [((*keys, str(index)), item) for index, item in enumerate(value)]
        elif isinstance(value, str):
            parts = value.split(delimiter)
            for body in parts[1::2]:
                label, _, encoding = body.removesuffix(";number").partition(";")
                yield Reference(label=label, encoding=encoding, keys=keys, is_whole=parts == ["", body, ""])
