"""Generates the encodings in which a secret can occur in other text."""

import binascii
import re
from collections.abc import Iterator
lazy from urllib.parse import quote, quote_plus

from markov import to_json, to_stored_json
lazy from markov_ext.http_client.url_target import encode_target

type Variant = tuple[str, str]  # the tag that names the encoding in a stored reference, and the encoded text

MAX_ENCODED_LENGTH = 1 << 16  # the individual lines of a longer secret are searched for only unencoded
MIN_CASE_VARIANT_LENGTH = 16  # a shorter secret in another letter case is likely to be an ordinary word
BASE64_URL_TRANSLATION = str.maketrans("+/", "-_")
# The escapes that Go's JSON encoder adds.
HTML_TRANSLATION = str.maketrans({character: f"\\u{ord(character):04x}" for character in "<>&"})


def generate_variants(text: str, min_length: int) -> Iterator[Variant]:
    """Yield `text` and each of its lines, unencoded and encoded, if they have at least `min_length` characters."""
    if len(text) < min_length or text.isspace():
        return
    yield from generate_encodings(text, "")
    for line_number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if len(line) < min_length or line == text:
            continue
        tag = f";line{line_number}"
        if len(text) <= MAX_ENCODED_LENGTH:
            yield from generate_encodings(line, tag)
        else:
            yield tag, line


def generate_short_variants(text: str, min_length: int) -> Iterator[Variant]:
    """Yield `text` and its escaped forms, if it has fewer than `min_length` characters."""
    if len(text) < min_length:
        yield from generate_escapes(text, "")


def generate_escapes(text: str, tag: str) -> Iterator[Variant]:
    """Yield `text`, unchanged and escaped for URLs, JSON and the shell."""
    yield tag, text
    if re.fullmatch(r"[A-Za-z0-9_.-]+", text):
        return
    data = encode_text(text)
    json_text = to_json(text)[1:-1]
    yield f"{tag};url", quote(data, safe="")
    yield f"{tag};url-path", quote(data)
    yield f"{tag};url-form", quote_plus(data)
    yield f"{tag};url-js", quote(data, safe="!*'()")
    yield f"{tag};url-target", encode_target(data)
    yield f"{tag};url-segment", encode_target(data).replace("?", "%3F")
    yield f"{tag};json", json_text
    yield f"{tag};json-ascii", to_stored_json(text)[1:-1]
    yield f"{tag};json-html", json_text.translate(HTML_TRANSLATION)
    yield f"{tag};json-slash", json_text.replace("/", "\\/")
    yield f"{tag};shell", text.replace("'", "'\"'\"'")


def generate_encodings(text: str, tag: str) -> Iterator[Variant]:
    """Yield the escaped forms of `text`, and its hex, letter case and base64 variants."""
    yield from generate_escapes(text, tag)
    data = encode_text(text)
    yield f"{tag};hex", data.hex()
    yield f"{tag};hex-upper", data.hex().upper()
    if len(text) >= MIN_CASE_VARIANT_LENGTH:
        yield f"{tag};upper", text.upper()
        yield f"{tag};lower", text.lower()
    for suffix, encoded in generate_base64_alignments(data):
        yield f"{tag};base64{suffix}", encoded
        yield f"{tag};base64url{suffix}", encoded.translate(BASE64_URL_TRANSLATION)


def generate_base64_alignments(data: bytes) -> Iterator[Variant]:
    """Yield the base64 of `data`, then the characters that depend only on `data` at byte offsets 0, 1 and 2."""
    yield "", binascii.b2a_base64(data, newline=False).decode()
    for offset, start in enumerate((0, 2, 3)):
        encoded = binascii.b2a_base64(bytes(offset) + data, newline=False).decode()
        yield f"-{offset}", encoded[start : (offset + len(data)) * 4 // 3]


def encode_text(text: str) -> bytes:
    """Return the bytes that a step's program receives for `text`, which may contain lone surrogates."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")
