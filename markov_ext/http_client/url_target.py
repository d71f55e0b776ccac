"""Encoding rules for a URL's host, path and query. This module does not import `ssl`, which is slow to load."""

import re
from urllib.parse import quote
lazy import unicodedata
lazy from encodings.idna import nameprep


def encode_target(target: bytes) -> str:
    """Percent-encode `target`, preserving delimiters and valid escapes. Any other % becomes %25."""
    return quote(re.sub(rb"%(?![0-9A-Fa-f]{2})", b"%25", target), safe="%/?:@!$&'()*+,;=[]")


def is_idna_ambiguous(host: str) -> bool:
    """Return whether Python's IDNA 2003 codec and IDNA 2008 encode `host` differently, as for `faß`."""
    if host.isascii():
        return False
    labels = re.split("[.\u3002]", unicodedata.normalize("NFKC", host).lower())
    try:
        return any(label != label.casefold() or label != nameprep(label) for label in labels)
    except UnicodeError:
        return False  # The codec rejects this host.
