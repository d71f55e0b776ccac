"""Traverses JSON values to find or replace the parts that hold secrets."""

import functools
import re
from collections.abc import Callable, Iterator

from markov import Json, find_misspelling, parse_json_container, to_json, to_number


def has_content(value: Json) -> bool:
    """Return False for null, booleans, zero and empty values, which are never masked."""
    return bool(value) and value is not True


@functools.lru_cache(maxsize=4096)
def escape_name(name: str) -> str:
    """Return `name` as it appears in a label: ASCII, with the punctuation of references percent-encoded."""
    return re.sub(r"[^A-Za-z0-9_/-]", lambda match: f"%{ord(match[0]):02x}%", name)


def iterate_leaves(value: Json, path: str = "") -> Iterator[tuple[str, Json]]:
    """Yield (path, leaf) for each string and number in `value`, including those in a string that is itself JSON."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from iterate_leaves(item, f"{path}.{escape_name(str(key))}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from iterate_leaves(item, f"{path}.{index}")
    elif has_content(value):
        yield path, value
        if isinstance(value, str) and (parsed := parse_json_container(value)) is not value:
            yield from iterate_leaves(parsed, path)


def is_engine_field(output: dict[str, Json], key: str) -> bool:
    """Return whether Markov wrote `output[key]`. Masking such a value, as "continue", would corrupt messages."""
    if key in ("exit_code", "rc", "status_code"):
        return isinstance(output[key], int)
    if key in ("action", "fired_rules", "approved_by", "approved_at"):
        return "fired_rules" in output and "facts" in output
    return False


def is_boilerplate_field(output: dict[str, Json], key: str) -> bool:
    """Return whether `output[key]` is masked in a secret output but not searched for in other text."""
    if key == "error":
        return output.get("failed") is True or "exit_code" in output or "status_code" in output
    return key == "headers" and "status_code" in output


def replace_at_path(value: Json, path: str, replace: Callable[[Json, str], Json], key: str = "") -> Json:
    """Return a copy of `value` in which each part at the dotted `path` is replaced by `replace(part, part_key)`.

    `*` matches every key or index. A missing key matches the existing key that it misspells, so a typo leaks nothing.
    """
    path = path.lstrip(".")
    if not path:
        return replace(value, key)
    head, _, rest = path.partition(".")
    if isinstance(value, dict):
        if path in value:
            head = path
            rest = ""
        if head != "*" and head not in value:
            head = find_misspelling(head, value) or head
        return {
            item_key: replace_at_path(item, rest, replace, item_key) if head in (item_key, "*") else item
            for item_key, item in value.items()
        }
    if isinstance(value, list):
        selected = to_number(head)
        return [
            replace_at_path(item, rest, replace, key)
            if head == "*" or selected in (index, index - len(value))
            else item
            for index, item in enumerate(value)
        ]
    if isinstance(value, str) and (parsed := parse_json_container(value)) is not value:
        replaced = replace_at_path(parsed, path, replace, key)
        return value if replaced == parsed else to_json(replaced)
    return value
