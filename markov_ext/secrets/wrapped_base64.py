"""Locates blocks of line-wrapped base64, in which a line break can split an encoded secret."""

import re
from collections.abc import Iterator

# Encoders wrap base64 after 76, 64 or 60 characters. The lookahead excludes hex digests.
FULL_LINE = r"(?=[0-9a-f]*[A-Zg-z+/])[A-Za-z0-9+/]{60}(?:[A-Za-z0-9+/]{16}|[A-Za-z0-9+/]{4})?"
LINE_BREAK = r"\r?\n| |(?:\\r)?\\n"  # literal, replaced by a space, or escaped for JSON
WRAPPED_BLOCK = rf"(?:{FULL_LINE}(?:{LINE_BREAK}))+[A-Za-z0-9+/=]*"
ALPHABET_TABLE = bytes((chr(byte).isalnum() and byte < 128) or byte in b"+/" for byte in range(256))
MIN_LINE_MASK = b"\1" * 60


def compute_alphabet_mask(text: str) -> bytes:
    """Return one byte for each character of `text`: 1 if it is in the base64 alphabet, otherwise 0."""
    return text.encode("ascii", "replace").translate(ALPHABET_TABLE)


def has_base64_line(text: str) -> bool:
    return MIN_LINE_MASK in compute_alphabet_mask(text)


def ends_with_base64_line(line: str) -> bool:
    """Return whether `line` ends with a FULL_LINE and a newline. Other text may precede the first line of a block."""
    return re.search(rf"(?<![A-Za-z0-9+/]){FULL_LINE}\r?\n\Z", line[-80:]) is not None


def find_wrapped_blocks(text: str) -> Iterator[re.Match[str]]:
    """Yield each match of WRAPPED_BLOCK. Matching only where MIN_LINE_MASK occurs is much faster than `finditer`."""
    mask = compute_alphabet_mask(text) + b"\0"
    end = 0
    while (start := mask.find(MIN_LINE_MASK, end)) >= 0:
        end = mask.index(0, start)
        if text[start - 1 : start + 1] == "\\n":
            start += 1
        if block := re.compile(WRAPPED_BLOCK).match(text, start):
            end = block.end()
            yield block


def find_wrapped_line_start(text: str, position: int) -> int:
    """Return the start of the line of wrapped base64 that contains `position`, or `position` if there is none."""
    for block in find_wrapped_blocks(text):
        if block.start() < position < block.end():
            starts = (match.end() for match in re.compile(LINE_BREAK).finditer(text, block.start(), block.end()))
            return max((start for start in starts if start <= position), default=block.start())
    return position
