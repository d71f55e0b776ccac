"""Distinguishes a misspelled `next` or `cursor` path from a result that has only one page."""

import difflib
import re
from collections.abc import Iterator

from markov import Json, get_member

MAX_DEPTH = 6
# Any other word can change the meaning of a key, as in prev_cursor, has_next or nextSyncToken.
NEUTRAL_WORDS = {
    *("next", "page", "cursor", "token", "offset", "url", "uri", "link", "href"),
    *("meta", "metadata", "data", "response", "links", "cursors", "paging", "pagination", "info", "odata"),
}


def find_similar_pointer_paths(body: Json, path: str) -> list[str]:
    """Return the paths in `body` that resemble `path` and whose values could be page pointers."""
    return [
        candidate
        for candidate, value in iter_scalars(body, path.split("."))
        if is_possible_pointer(value) and (is_typo(path, candidate) or is_synonym(path, candidate))
    ]


def iter_scalars(value: Json, indexes: list[str], keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Json]]:
    """Yield each scalar with its path. List items are user data, so only those at `indexes` are visited."""
    if not isinstance(value, (dict, list)):
        yield ".".join(keys), value
    elif len(keys) < MAX_DEPTH:
        for key in value if isinstance(value, dict) else indexes:
            yield from iter_scalars(get_member(value, key), indexes, (*keys, key))


def is_possible_pointer(value: Json) -> bool:
    if type(value) is int:
        return value > 0
    return isinstance(value, str) and len(value.split()) == 1


def split_words(path: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W_A-Z]+", path)]


def is_typo(path: str, candidate: str) -> bool:
    """Return whether the paths differ by at most two insertions or deletions, ignoring case and punctuation."""
    configured = "".join(split_words(path))
    actual = "".join(split_words(candidate))
    matcher = difflib.SequenceMatcher(None, configured, actual)
    matching_length = sum(block.size for block in matcher.get_matching_blocks())
    return configured[:1] == actual[:1] and len(configured) + len(actual) - 2 * matching_length <= 2


def is_synonym(path: str, candidate: str) -> bool:
    """Return whether `candidate` is another name for the next page, or the same key at a different depth."""
    configured = split_words(path)
    actual = split_words(candidate)
    is_same_key = "next" not in configured and path.split(".")[-1] == candidate.split(".")[-1]
    return ("next" in actual or is_same_key) and set(actual) <= NEUTRAL_WORDS.union(configured)
