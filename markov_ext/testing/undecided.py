"""Values that only a real run can compute, and the cause that determines each value.

Templates raise Undecided for a name whose value is UNDECIDED, but do not inspect a map or a list. So a value that
contains UNDECIDED must be replaced as a whole before it is bound to a name, unless it is a PartialMap.
"""

lazy from typing import NoReturn

from markov import MISSING, UNDECIDED, Json, Scope, Undecided

# The prefixes of scope entries, which no template can name.
CAUSE_PREFIX = "\0cause:"
UNSET_PREFIX = "\0unset:"


class PartialMap(dict[str, Json]):
    """A map of which only the entries `known` are decided. Any other access raises Undecided for `name`."""

    def __init__(self, name: str, known: dict[str, Json]) -> None:
        super().__init__(known)
        self.name = name

    def raise_undecided(self, *arguments: object) -> NoReturn:
        raise Undecided(self.name)

    def get(self, key: str, default: Json = None) -> Json:
        return self[key]

    __missing__ = __contains__ = __iter__ = __len__ = keys = values = items = raise_undecided


def contains_undecided(value: Json) -> bool:
    """Return whether `value` contains UNDECIDED. Strings are compared by equality, to match a deserialized copy."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, PartialMap) or (isinstance(item, str) and item == UNDECIDED):
            return True
        if isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list):
            pending += item
    return False


def collapse_undecided(value: Json) -> Json:
    """Return UNDECIDED if any part of `value` is undecided, and otherwise `value`."""
    return UNDECIDED if contains_undecided(value) else value


def set_cause(scope: Scope, name: str, cause: str, may_be_unset: bool = False) -> None:
    """Record the `cause` that determines `name` in `scope`. `cause` completes the phrase "decided by".

    With `may_be_unset`, `cause` also determines whether `name` is set.
    """
    scope.extra[CAUSE_PREFIX + name] = cause
    scope.extra[UNSET_PREFIX + name] = may_be_unset


def is_possibly_unset(scope: Scope, name: str) -> bool:
    return scope.find_value(UNSET_PREFIX + name) is True


def find_cause(scope: Scope, name: str) -> str:
    cause = scope.find_value(CAUSE_PREFIX + name)
    return f'the value of "{name}"' if cause is MISSING else str(cause)
