"""Finds a secret that is too short for a substring search, where it follows a secret name or is a URL's password."""

import re
from collections.abc import Container, Iterator

from markov import SECRET_SUFFIXES

MAX_ENCODED_LENGTH = 7 * 12  # seven characters of four bytes each, percent-encoded
NAME_ENDINGS = (*SECRET_SUFFIXES, "passphrase", "pass", "pwd", "pw", "_key", "-key")
NAME = f"(?:{'|'.join(sorted(NAME_ENDINGS, reverse=True))})"
NAME_SUFFIX = r"(?:[0-9]{1,3}|[_-][a-z0-9]{1,20})?"
QUOTE = r"""(?:\\?["'{])?"""
WHITESPACE = r"[ \t]{0,40}"
USERINFO = r"://[^\s/?#:]*:|:(?=[^\s:]{1,30}@(?:tcp|unix)\()"  # of a URL, or of a MySQL DSN
# Matches `PGPASSWORD=`, `"api_key": "`, `--db-password ` and `://user:`, but not `<secret:`.
VALUE_PREFIX = (
    rf"{NAME}(?<!<secret){NAME_SUFFIX}{QUOTE}{WHITESPACE}[=:]{WHITESPACE}{QUOTE}"
    rf"|--[a-z_-]{{0,40}}?{NAME}{NAME_SUFFIX} {WHITESPACE}{QUOTE}|{USERINFO}"
)
VALUE_CONTINUATION = r"[\w@-]|[./:]\w"


def find_short_secrets(text: str, secrets: Container[str]) -> Iterator[tuple[int, int]]:
    """Yield (start, end) wherever one of `secrets` is the whole value after a VALUE_PREFIX in `text`."""
    lower_text = text.encode("ascii", "replace").lower().decode()  # unlike str.lower, this preserves every index
    for prefix in re.finditer(VALUE_PREFIX, lower_text):
        start = prefix.end()
        for end in range(min(start + MAX_ENCODED_LENGTH, len(text)), start, -1):
            if text[start:end] in secrets and is_value_end(prefix[0], text[end : end + 2]):
                yield start, end
                break


def is_value_end(prefix: str, following_text: str) -> bool:
    """Return whether the value after `prefix` ends before `following_text`. A URL's password ends at `@`."""
    if prefix.startswith(":"):
        return following_text.startswith("@")
    return not re.match(VALUE_CONTINUATION, following_text)
