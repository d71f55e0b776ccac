"""Builds the text of a simple-protocol query, with its parameters inlined.

pg8000's own parameters cost three round trips for each statement, and outside a transaction PgBouncer may bind them to
another client's statement. So strings are sent dollar-quoted, a form in which no character is special.
"""

import os
lazy from collections.abc import Sequence

from markov import sanitize_for_storage


def append_statement(fragments: list[str], sql: str, parameters: Sequence[object]) -> None:
    """Append `sql` to `fragments`, with each `?` replaced by its parameter. String parameters are not copied."""
    prefix, *suffixes = sql.split("?")
    assert len(suffixes) == len(parameters), sql
    fragments.append(prefix)
    for value, suffix in zip(parameters, suffixes):
        if value is None:
            fragments.append(f" NULL {suffix}")
        elif isinstance(value, str):
            text = value if value.isascii() and "\0" not in value else sanitize_for_storage(value)
            tag = "$m"
            while tag in text:
                tag = f"$m{os.urandom(8).hex()}"
            fragments += (f" {tag}$", text, f"{tag}$ {suffix}")
        else:
            assert isinstance(value, (int, float)), type(value)
            fragments.append(f" {value} {suffix}")
    fragments.append(";")
