"""The value and the column names that CSV and Markdown tables have in common."""

import unicodedata
lazy from collections.abc import Iterable

from markov import MAX_NODES, InvalidWorkflowError, Json

type Record = tuple[int, list[str]]  # the number of a row's first line, and its cells


def build_table(column_names: list[str], records: Iterable[Record], path: str, file_size: int) -> dict[str, Json]:
    """Return `rows`, and each column joined by commas. `file_size` is in characters, and bounds the cell count."""
    rows: list[dict[str, str]] = []
    column_count = len(column_names)
    for row_count, (line_number, cells) in enumerate(records, 1):
        if row_count * column_count > max(MAX_NODES, file_size):  # padding short rows could use unbounded memory
            raise InvalidWorkflowError(f"{path}:{line_number}: the table has more than {MAX_NODES:,} cells")
        if any(cells):
            rows.append(dict(zip(column_names, cells + [""] * (column_count - len(cells)))))
    columns = {name: ",".join(quote_cell(row[name]) for row in rows) for name in column_names}
    return {**columns, "rows": rows}


def quote_cell(cell: str) -> str:
    """Format `cell` for a joined column, so that the `csv` filter reads 12,5 or "a" back as one unchanged cell."""
    if "," in cell or cell.lstrip().startswith('"'):
        return '"' + cell.replace('"', '""') + '"'
    return cell


def derive_column_name(header_cell: str, column_number: int) -> str:
    return to_snake_case(header_cell) or header_cell or f"column_{column_number}"


def to_snake_case(text: str) -> str:
    normalized_text = unicodedata.normalize("NFC", text).lower()
    characters = (character if unicodedata.category(character)[0] in "LMN" else " " for character in normalized_text)
    return "_".join("".join(characters).split())
