"""Reads the first table of a Markdown document, and rejects layouts in which rows would be lost."""

import itertools
import re
lazy from collections.abc import Iterator

from markov import InvalidWorkflowError, Json, format_value
from markov_ext.formats.frontmatter import erase_frontmatter, normalize_newlines
from markov_ext.formats.table import build_table, derive_column_name
from markov_ext.formats.table_numbers import check_numbers

CODE_FENCE = re.compile(r"`{3,}(?=[^`]*$)|~{3,}")
ANSI_COLOR = re.compile(r"\x1b\[[0-9;]*m")
DASH_TRANSLATION = str.maketrans("=\N{EN DASH}\N{EM DASH}", "---")
# A row is tokenized into escapes and pipes. If that yields too many cells, code spans become tokens too.
ROW_TOKENS = re.compile(r"(\\[\\|]|\|)")
ROW_TOKENS_WITH_CODE = re.compile(r"(\\[\\|]|`[^`]*`|\|)")
HEADING = re.compile("#+ ")
HEADING_OR_LIST_ITEM = re.compile(r"(?:#+|[-*+]|[0-9]+\.) [^|]")
LINK = re.compile(r"\[[^]]*\]\([^)]*\)")
# Lines that may directly follow a table: another Markdown block, or the row count that psql prints.
BLOCK_START = re.compile(r"(?:#+|[-*+]|[0-9]+[.)])(?:\s|$)|[<>]|```|~~~|[*_ ]+$|\([0-9]+ rows?\)$")
LINE_BREAK_REMEDY = "keep each row on one line, and write <br> for a line break"


class Line:
    """A stripped, non-blank line. `is_contiguous` is false if a blank line precedes it."""

    def __init__(self, text: str, number: int, is_contiguous: bool, indent: int) -> None:
        self.text = text
        self.number = number
        self.is_contiguous = is_contiguous
        self.indent = indent
        self.has_leading_pipe = text.startswith("|")
        self.has_trailing_pipe = text.endswith("|") and not text.endswith("\\|")
        self.is_sentence = text.endswith((".", ":", "!", "?"))
        normalized_text = text.translate(DASH_TRANSLATION)
        self.is_dashes = "-" in normalized_text and not normalized_text.strip("|+-: \t\xa0")
        self.is_delimiter = self.is_dashes and ("|" in text or "+-" in normalized_text)  # an alignment row or a border


def read_table(text: str, path: str, options: dict[str, Json] | None = None) -> dict[str, Json] | None:
    """Return the first table's `rows` and each column joined by commas, or None if `text` has no table.

    A table in a code block is used only if there is none outside.
    """
    for lines in partition_by_code_fence(ANSI_COLOR.sub("", normalize_newlines(text))):
        header_index = next((index for index, pair in enumerate(itertools.pairwise(lines)) if is_header(*pair)), None)
        if header_index is not None:
            break
    else:
        reject_unmatched_alignment_row(partition_by_code_fence(normalize_newlines(text))[0], path)
        return None
    check_header(lines, header_index, path)
    column_names = derive_column_names(split_cells(lines[header_index].text))
    width = len(column_names)
    body = iterate_body_lines(lines[header_index:], width, path)
    records = [(line.number, parse_row(line.text, width, f"{path}:{line.number}")) for line in body]
    records = check_numbers([(number, cells) for number, cells in records if any(cells)], path, options or {})
    return build_table(column_names, records, path, len(text))


def partition_by_code_fence(text: str) -> tuple[list[Line], list[Line]]:
    """Return the lines outside code fences, and those inside."""
    prose_lines: list[Line] = []
    code_lines: list[Line] = []
    fence = ""
    for line in iterate_visible_lines(text):
        if fence and line.text.startswith(fence) and not line.text.strip(fence[0]):
            fence = ""
        elif not fence and (fence_match := CODE_FENCE.match(line.text)):
            fence = fence_match[0]
        if fence:
            code_lines.append(line)
        else:
            prose_lines.append(line)
    return prose_lines, code_lines


def iterate_visible_lines(text: str) -> Iterator[Line]:
    """Yield the non-blank lines, without frontmatter, HTML comments, or the blockquote markers before a table row."""
    text = erase_frontmatter(text)
    is_contiguous = False
    in_comment = False
    last_comment_line_number = 0  # a "<!--" after this line is unterminated, and is treated as text
    if "-->" in text:
        last_comment_line_number = text.count("\n", 0, text.rfind("-->")) + 1
    for line_number, raw_line in enumerate(text.split("\n"), 1):
        line = raw_line.strip()
        indent = len(raw_line) - len(raw_line.lstrip(" "))
        if not line:
            is_contiguous = False
        elif in_comment or (line.startswith("<!--") and line_number <= last_comment_line_number):
            _, terminator, line = line.partition("-->")
            in_comment = not terminator
            line = line.strip()
        if line.endswith("-->") and (uncommented_line := line.rpartition("<!--")[0].rstrip()).endswith("|"):
            line = uncommented_line
        if line:
            unquoted_line = line.lstrip("> ")
            yield Line(unquoted_line if unquoted_line.startswith("|") else line, line_number, is_contiguous, indent)
            is_contiguous = True


def split_cells(text: str, token_pattern: re.Pattern[str] = ROW_TOKENS) -> list[str]:
    tokens_by_cell: list[list[str]] = [[]]
    for token in token_pattern.split(text):
        if token == "|":
            tokens_by_cell.append([])
        else:
            tokens_by_cell[-1].append(token.replace("\\|", "|"))
    cells = ["".join(tokens).strip() for tokens in tokens_by_cell]
    if len(cells) > 1 and not cells[-1]:
        cells.pop()
    return cells[1:] if text.startswith("|") else cells


def is_header(line: Line, next_line: Line) -> bool:
    if "|" not in line.text or line.is_dashes:
        return False
    if not line.has_leading_pipe:
        delimiter_text = next_line.text.replace("+", "|")  # psql separates the columns of its delimiter row with +
        return next_line.is_delimiter and len(split_cells(line.text)) == len(split_cells(delimiter_text))
    return next_line.is_dashes or (next_line.has_leading_pipe and not is_title(line, next_line))


def is_title(line: Line, next_line: Line) -> bool:
    return sum(map(bool, split_cells(line.text))) <= 1 < len(split_cells(next_line.text))


def is_alignment_row(line: Line) -> bool:
    return line.is_delimiter and "|" in line.text and (" - " not in line.text or "---" in line.text)


def reject_unmatched_alignment_row(lines: list[Line], path: str) -> None:
    """Raise if `lines`, none of which was accepted as a header, include an alignment row under a malformed one."""
    for line, next_line in itertools.pairwise(lines):
        if "|" in line.text and next_line.is_contiguous and is_alignment_row(next_line):
            raise InvalidWorkflowError(
                f"{path}:{line.number}: the header does not fit the row below it; {LINE_BREAK_REMEDY}"
            )


def check_header(lines: list[Line], header_index: int, path: str) -> None:
    """Raise if `lines[header_index]` is really the first row under a malformed header and its alignment row."""
    if header_index >= 2 and not lines[header_index + 1].is_dashes:
        reject_unmatched_alignment_row(lines[header_index - 2 : header_index], path)


def iterate_body_lines(lines: list[Line], width: int, path: str) -> Iterator[Line]:
    """Yield the rows under the header `lines[0]`. A blank line ends them only if prose or another table follows."""
    header = lines[0]
    first_row_index = 2 if lines[1].is_dashes else 1
    for index in range(first_row_index, len(lines)):
        line = lines[index]
        if line.is_delimiter and ("---" in line.text or "|" not in line.text):  # "| - | - |" is a data row
            continue
        if not line.is_contiguous and index + 1 < len(lines) and is_alignment_row(lines[index + 1]):
            return
        if not line.has_leading_pipe:
            is_row = line.is_contiguous and "|" in line.text and not HEADING.match(line.text)
            if not is_row or (header.has_leading_pipe and len(split_cells(line.text)) != width):
                reject_detached_rows(lines[:index], lines[index:], width, path)
                reject_ambiguous_line(lines[:index], line, path)
                return
        elif header.has_trailing_pipe and (last_line := find_multiline_row_end(lines, index, width)):
            problem = f"a cell has a line break, so this row runs on to line {last_line.number}"
            raise InvalidWorkflowError(f"{path}:{line.number}: {problem}; {LINE_BREAK_REMEDY}")
        yield line


def find_multiline_row_end(lines: list[Line], start_index: int, width: int) -> Line | None:
    """Return the later line that completes the `width + 1` pipes of the row at `start_index`, if there is one."""
    missing_pipe_count = width + 1
    is_terminated = lines[start_index].has_trailing_pipe
    for index in range(start_index, len(lines)):
        line = lines[index]
        if index == start_index + 1 and (line.text == "|" or (line.has_leading_pipe and is_terminated)):
            break  # only the trailing pipe wrapped, or the row has fewer cells than the header
        missing_pipe_count -= ROW_TOKENS_WITH_CODE.findall(line.text).count("|")
        if missing_pipe_count <= 0:
            return line if index > start_index and missing_pipe_count == 0 and line.has_trailing_pipe else None
    return None


def reject_detached_rows(table_lines: list[Line], remaining_lines: list[Line], width: int, path: str) -> None:
    """Raise if `remaining_lines`, which follow the table, include a row of `width` cells that has no header."""
    omits_leading_pipes = any(not line.has_leading_pipe and not line.is_dashes for line in table_lines)
    has_sentences = any(line.is_sentence for line in table_lines)
    for line in get_lines_before_next_table(remaining_lines, width):
        cells = split_cells(line.text, ROW_TOKENS_WITH_CODE)
        has_row_shape = "|" in line.text and len(cells) == width and line.indent < table_lines[0].indent + 4
        is_prose = HEADING_OR_LIST_ITEM.match(line.text) or (line.is_sentence and not has_sentences)
        is_link_list = all(LINK.fullmatch(cell) for cell in cells)
        if has_row_shape and not is_prose and not is_link_list and (line.has_leading_pipe or omits_leading_pipes):
            if line is remaining_lines[0]:
                end_line_number = line.number - 1
                cause = "blank line"
            else:
                end_line_number = remaining_lines[0].number
                cause = "line"
            problem = f"this {cause} ends the table, but line {line.number} is a row with no header of its own"
            raise InvalidWorkflowError(f"{path}:{end_line_number}: {problem}; keep the rows together, each on one line")


def reject_ambiguous_line(table_lines: list[Line], line: Line, path: str) -> None:
    """Raise if `line`, directly below the table, may be data. GFM parses such a line as a row even without pipes."""
    is_below_border = table_lines[-1].is_dashes and len(table_lines) > 2
    if not line.is_contiguous or line.is_dashes or is_below_border or BLOCK_START.match(line.text):
        return
    first_cells = (cell for row in table_lines[1:] if not row.is_dashes for cell in split_cells(row.text)[:1])
    if line.is_sentence and not any(cell.endswith(line.text[-1]) for cell in first_cells):
        return
    problem = f"{format_value(line.text)} is directly below the table, and could be a row or prose"
    raise InvalidWorkflowError(f"{path}:{line.number}: {problem}; start a row with |, or put a blank line above prose")


def get_lines_before_next_table(lines: list[Line], width: int) -> list[Line]:
    """Return the lines before the next table's header or title, excluding lines of dashes.

    A header without an alignment row is recognized only if its cell count differs from `width`.
    """
    for index, (line, next_line) in enumerate(itertools.pairwise(lines)):
        is_underlined = is_alignment_row(next_line) or (next_line.is_dashes and next_line.is_contiguous)
        if (is_underlined and "|" in line.text) or (
            is_header(line, next_line) and len(split_cells(line.text)) != width
        ):
            has_title = index > 0 and is_title(lines[index - 1], line)
            lines = lines[: index - 1] if has_title else lines[:index]
            break
    return [line for line in lines if not line.is_dashes]


def parse_row(text: str, width: int, source_location: str) -> list[str]:
    for token_pattern in (ROW_TOKENS, ROW_TOKENS_WITH_CODE):
        cells = split_cells(text, token_pattern)
        if not any(cells[width:]):
            return cells
    problem = f"this row has {len(cells)} cells, and the header {width}"
    raise InvalidWorkflowError(f"{source_location}: {problem}; write \\| for a pipe inside a cell")


def derive_column_names(header_cells: list[str]) -> list[str]:
    """Return unique names. A duplicate gets its column number as a suffix."""
    names: dict[str, None] = {}
    for column_number, header_cell in enumerate(header_cells, 1):
        name = derive_column_name(header_cell, column_number)
        while name in names:
            name = f"{name}_{column_number}"
        names[name] = None
    return list(names)
