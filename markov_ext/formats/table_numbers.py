"""Finds the cells and rows of a table that would silently produce a wrong number."""

import math
import re

from markov import InvalidWorkflowError, Json, format_value, to_number
from markov_ext.formats.table import Record

AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")  # for example, 1.234
DECIMAL_POINT_NUMBER = re.compile(r"[-+]?[0-9]*\.[0-9]+")
THOUSANDS_COMMA_NUMBER = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
# Four groups without a decimal comma do not match, since they can be an IP address.
DECIMAL_COMMA_NUMBER = re.compile(
    r"[-+]?(?:[0-9]+(?:,[0-9]+)?|[1-9][0-9]{0,2}(?:(?:[. \xa0\u202f][0-9]{3})+,[0-9]+|(?:[. \xa0\u202f][0-9]{3}){1,2}))"
)
DECIMAL_COMMA_TRANSLATION = str.maketrans(",", ".", ". \xa0\u202f")
TOTAL_LABEL = re.compile(
    r"(?i)(?<![^\W_])(?:(?:sub)?total[es]?|totaal|sum(?:m?[ae])?|gesamt\w*|итого|合[计計])(?![^\W_])"
)
TOTAL_TOLERANCE = 0.005  # relative; a spreadsheet adds unrounded values and exports rounded ones


def check_numbers(records: list[Record], path: str, options: dict[str, Json], separator: str = "") -> list[Record]:
    """Apply the options `decimal_separator` and `total_row` to `records`. Raises if one is needed but unset."""
    if options.get("decimal_separator") == ",":
        records = [(line_number, [convert_decimal_comma(cell) for cell in cells]) for line_number, cells in records]
    elif options.get("decimal_separator") is None:
        check_decimal_separator(records, path, separator)
    if options.get("total_row") == "keep":
        return records
    total_rows = find_total_rows(records)
    if total_rows and options.get("total_row") is None:
        line_number, value = next(iter(total_rows.items()))
        problem = f"this row looks like a total, since {format_value(value)} is the sum of other rows in its column"
        remedy = "set total_row: drop or total_row: keep on the artifact"
        raise InvalidWorkflowError(f"{path}:{line_number}: {problem}; {remedy}")
    return [(line_number, cells) for line_number, cells in records if line_number not in total_rows]


def convert_decimal_comma(cell: str) -> str:
    return cell.translate(DECIMAL_COMMA_TRANSLATION) if DECIMAL_COMMA_NUMBER.fullmatch(cell.strip()) else cell


def implies_decimal_comma(cell: str) -> bool:
    """Whether `cell` is a number only with a decimal comma or thousands points, such as 12,5 or 1.234.567."""
    has_separators = "," in cell or cell.count(".") > 1
    return has_separators and bool(DECIMAL_COMMA_NUMBER.fullmatch(cell)) and not THOUSANDS_COMMA_NUMBER.fullmatch(cell)


def check_decimal_separator(records: list[Record], path: str, separator: str) -> None:
    """Reject a cell such as 1.234 if the file implies a decimal comma, unless its column has a cell such as 1.5."""
    ambiguous_cells: dict[int, tuple[int, str]] = {}
    decimal_point_columns: set[int] = set()
    reason = 'the cells are separated by ";"' if separator == ";" else ""
    for line_number, cells in records:
        for index, cell in enumerate(map(str.strip, cells)):
            if "." not in cell and "," not in cell:
                continue
            if AMBIGUOUS_NUMBER.fullmatch(cell):
                ambiguous_cells.setdefault(index, (line_number, cell))
            elif DECIMAL_POINT_NUMBER.fullmatch(cell):
                decimal_point_columns.add(index)
            elif not reason and implies_decimal_comma(cell):
                reason = f"line {line_number} has {format_value(cell)}"
    for index, (line_number, cell) in ambiguous_cells.items():
        if reason and index not in decimal_point_columns:
            problem = f"{format_value(cell)} could mean {cell.replace('.', '')}, since {reason}"
            remedy = 'set decimal_separator: "," or decimal_separator: "." on the artifact'
            raise InvalidWorkflowError(f"{path}:{line_number}: {problem}; {remedy}")


def parse_cell_number(cell: str) -> float:
    """Return the value of `cell`, ignoring Markdown emphasis, or 0 if it is not a number in float range."""
    number = to_number(cell.strip("*_")) or 0
    return float(number) if abs(number) < 1e300 else 0.0


def add_to_sums(sums: dict[int, float], cells: list[str]) -> None:
    for index, cell in enumerate(cells):
        sums[index] = sums.get(index, 0.0) + parse_cell_number(cell)


def find_candidate_lines(records: list[Record]) -> set[int]:
    """Find the rows labelled with a word such as "Total", and the last row if only its first cell is empty."""
    line_numbers = {line_number for line_number, cells in records if TOTAL_LABEL.search(next(filter(None, cells), ""))}
    if len(records) > 2 and not records[-1][1][0] and all(cells[0] for _, cells in records[:-1]):
        line_numbers.add(records[-1][0])
    return line_numbers


def find_total_rows(records: list[Record]) -> dict[int, str]:
    """Return, by line number, each candidate row's cell that equals the sum of its column or of its group of rows."""
    candidate_line_numbers = find_candidate_lines(records)
    if not candidate_line_numbers:
        return {}
    table_sums: dict[int, float] = {}
    for line_number, cells in records:
        if line_number not in candidate_line_numbers:
            add_to_sums(table_sums, cells)
    total_rows: dict[int, str] = {}
    group_sums: dict[int, float] = {}
    for line_number, cells in records:
        if line_number not in candidate_line_numbers:
            add_to_sums(group_sums, cells)
            continue
        for index, cell in enumerate(cells):
            number = parse_cell_number(cell)
            sums = (table_sums.get(index, 0.0), group_sums.get(index, 0.0))
            if number and any(math.isclose(number, total, rel_tol=TOTAL_TOLERANCE) for total in sums):
                total_rows.setdefault(line_number, cell)
        group_sums = {}
    return total_rows
