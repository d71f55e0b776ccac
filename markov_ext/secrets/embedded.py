"""Finds the secrets inside a variable that is not secret as a whole: URL passwords, `password=...` and fields."""

import re
from collections.abc import Callable, Iterator
lazy from urllib.parse import unquote

from markov import BOOLEAN_WORDS, Json, is_secret_name, parse_json_container
from markov_ext.secrets.references import EMBEDDED_MARKER
from markov_ext.secrets.values import escape_name, has_content, iterate_leaves

URL_PASSWORD_NAME = "url_password"
# A password may contain an unescaped "/", unless the text before that is a port number.
URL_PASSWORD = r"""://[^\s/?#:"\[]*:(?:([^\s/?#"]+)|(?![0-9]*[/?#])([^\s"@]+))@(?!sha256:)"""
URL_TOKEN = r"://([A-Za-z0-9_-]{20,})@(?!sha256:)"
MYSQL_PASSWORD = r"(?<![^\s=])[\w.-]+:(\S+)@(?:tcp|unix)\("
ASSIGNMENT = r"(?<![\w-])(?:([\w-]{1,80}) ?= ?|(--[\w-]{1,80}) +(?!-))"
QUOTED_VALUE = r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|\{([^{}]*)\}"""
BEARER_TOKEN = r"\b(?:Bearer|Basic) +(?=[A-Za-z]*[0-9._~+/=-])([A-Za-z0-9._~+/=-]{16,})"
PLACEHOLDER = r"\{\{|\{%|<secret:|^\$[{(]|^\$[A-Z_][A-Z0-9_]*$"

type EmbeddedSecret = tuple[str, str, Json]  # the label's suffix, the display name, and a string or a number


def find_embedded_secrets(
    value: Json, is_secret_key: Callable[[str], bool], path: str = ""
) -> Iterator[EmbeddedSecret]:
    """Yield each secret in `value`. `is_secret_key(key)` returns whether a map key is a secret name."""
    if isinstance(value, dict):
        for key, item in value.items():
            item_path = f"{path}.{escape_name(key)}"
            if is_secret_key(key):
                for leaf_path, leaf in iterate_leaves(item, item_path):
                    if not re.search(PLACEHOLDER, str(leaf)):
                        yield f"{leaf_path}{EMBEDDED_MARKER}field", key, leaf
            else:
                yield from find_embedded_secrets(item, is_secret_key, item_path)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from find_embedded_secrets(item, is_secret_key, f"{path}.{index}")
    elif isinstance(value, str):
        parsed = parse_json_container(value)
        if parsed is not value:
            yield from find_embedded_secrets(parsed, is_secret_key, path)
            return
        passwords = [(name, text) for name, text in dict.fromkeys(find_passwords(value)) if is_password(text)]
        for index, (name, text) in enumerate(passwords):
            yield f"{path}{EMBEDDED_MARKER}{index}", name, text


def is_password(text: str) -> bool:
    return has_content(text) and text.lower() not in BOOLEAN_WORDS and not re.search(PLACEHOLDER, text)


def find_passwords(text: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each password in `text`, as written and decoded."""
    if "@" in text:
        for pattern in (URL_PASSWORD, URL_TOKEN, MYSQL_PASSWORD):
            for match in re.finditer(pattern, text):
                yield from decode_percent_escapes(URL_PASSWORD_NAME, match[match.lastindex or 0])
    if "Bearer " in text or "Basic " in text:
        for match in re.finditer(BEARER_TOKEN, text):
            yield "authorization", match[1]
    if "=" in text or "--" in text:
        for match in re.finditer(ASSIGNMENT, text):
            name = (match[1] or match[2]).lstrip("-")
            if is_secret_name(name) or is_password_keyword(name, text):
                yield from read_assigned_value(name, text, match)


def is_password_keyword(name: str, text: str) -> bool:
    """Return whether `name` is a password key in `text`: `Pwd` in an ODBC connection string, `pass` in a query."""
    return (name.lower() == "pwd" and ";" in text) or (name.lower() == "pass" and "://" in text)


def read_assigned_value(name: str, text: str, assignment: re.Match[str]) -> Iterator[tuple[str, str]]:
    """Yield the value after `name=`. The character before `name` determines which separator ends an unquoted value."""
    start = assignment.end()
    if quoted := re.compile(QUOTED_VALUE).match(text, start):
        value = quoted[quoted.lastindex or 0]
        yield name, value
        yield name, re.sub(r"\\(.)", r"\1", value)
        return
    separator = text[: assignment.start()].rstrip(" ")[-1:]
    if separator in ("?", "&"):
        yield from decode_percent_escapes(name, re.split(r"""[\s&#"']""", text[start:], maxsplit=1)[0])
    elif separator == ";":
        yield name, re.split(r"[;\r\n]", text[start:], maxsplit=1)[0].strip()
    elif not (assignment[0].endswith("= ") and re.match(r"\w+=", text[start:])):  # `password= host=db` is empty
        yield name, re.split(r"\s|[;&,][\w ]+=", text[start:], maxsplit=1)[0]


def decode_percent_escapes(name: str, text: str) -> Iterator[tuple[str, str]]:
    yield name, text
    if "%" in text:
        yield name, unquote(text, errors="surrogateescape")
