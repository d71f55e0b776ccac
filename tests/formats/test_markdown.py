"""Parsing Markdown frontmatter and tables. MARKOV_FUZZ_EXAMPLES sets the number of fuzz examples."""

import contextlib
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from markov import InvalidWorkflowError, to_json
from markov_ext.formats.frontmatter import read_document
from markov_ext.formats.markdown import read_table

HEADER = "| Issue Key | État |\n"
ALIGNMENT_ROW = "|---|---|\n"
FIRST_ROW = "| A-1 | open |\n"
SECOND_ROW = "| A-2 | |\n"
TABLE = HEADER + ALIGNMENT_ROW + FIRST_ROW + SECOND_ROW
OTHER_TABLE = "| x | y |\n|---|---|\n| 1 | 2 |\n"
EXPECTED_ROWS = [{"issue_key": "A-1", "état": "open"}, {"issue_key": "A-2", "état": ""}]
TABLE_VARIANTS = {
    "canonical": TABLE,
    "an unterminated comment": "<!-- draft\n\n" + TABLE,
    "no final newline": TABLE.strip(),
    "CRLF": TABLE.replace("\n", "\r\n"),
    "CR": TABLE.replace("\n", "\r"),
    "alignment": HEADER + "| :-- | :-: |\n" + FIRST_ROW + SECOND_ROW,
    "one dash": HEADER + "|-|-|\n" + FIRST_ROW + SECOND_ROW,
    "typographic dashes": HEADER + "|—|–-|\n" + FIRST_ROW + SECOND_ROW,
    "equals signs": HEADER + "|===|===|\n" + FIRST_ROW + SECOND_ROW,
    "a rule of dashes alone": HEADER + "----------\n" + FIRST_ROW + SECOND_ROW,
    "no alignment row": HEADER + FIRST_ROW + SECOND_ROW,
    "no spaces": TABLE.replace("| ", "|").replace(" |", "|"),
    "tabs and no-break spaces": TABLE.replace("| ", "|\t").replace(" |", "\xa0|"),
    "no outer pipes": "Issue Key | État\n--- | ---\nA-1 | open\nA-2 |\n",
    "no closing pipes": "| Issue Key | État\n|---|---\n| A-1 | open\n| A-2\n",
    "one row without outer pipes": HEADER + ALIGNMENT_ROW + "A-1 | open\n" + SECOND_ROW,
    "an extra pipe": HEADER + ALIGNMENT_ROW + "| A-1 | open ||\n" + SECOND_ROW,
    "indented": "- a list\n" + "".join(f"    {line}  \n" for line in TABLE.splitlines()),
    "quoted": "".join(f"> {line}\n" for line in TABLE.splitlines()),
    "boxed": f"+--+--+\n{HEADER}+--+--+\n{FIRST_ROW}+--+--+\n{SECOND_ROW}+--+--+\n",
    "styled headers": "| **ISSUE-key** | `E\u0301tat`: |\n" + ALIGNMENT_ROW + FIRST_ROW + SECOND_ROW,
    "prose": f"# A | B\n\nUse a | b here.\n{TABLE}That is all.\n\nOr c | d.\n",
    "prose with a pipe just below": TABLE + "Try `a | b` or `c | d`.\n",
    "a heading with a pipe above": "Report | May\n---\n\n" + TABLE,
    "a horizontal rule below": TABLE + "\n---\n\n" + OTHER_TABLE,
    "a title row": "| Open issues |\n" + TABLE,
    "a wide title row": "| Open issues | |\n\n" + TABLE,
    "empty rows": HEADER + ALIGNMENT_ROW + "| | |\n" + FIRST_ROW + "\n" + SECOND_ROW + "|||\n",
    "double spacing": TABLE.replace("\n", "\n\n"),
    "double spacing, then a table": (TABLE + OTHER_TABLE).replace("\n", "\n\n"),
    "comments": (
        f"<!--\n{OTHER_TABLE}-->\n{HEADER}{ALIGNMENT_ROW}"
        f"| A-1 | open | <!-- new -->\n<!-- | A-9 | x | -->\n{SECOND_ROW}"
    ),
    "a second table": f"{TABLE}\n{OTHER_TABLE}",
    "a rule above the last row": HEADER + ALIGNMENT_ROW + FIRST_ROW + ALIGNMENT_ROW + SECOND_ROW,
    "colour codes": f"\x1b[1m{HEADER.strip()}\x1b[0m\n{ALIGNMENT_ROW}{FIRST_ROW}{SECOND_ROW}",
    "a second table under a heading": f"{TABLE}## More | less\n{OTHER_TABLE}",
    "frontmatter": f"---\ntitle: a | b\nnote: |\n  | x | y |\n  | 1 | 2 |\n---\n{TABLE}",
    "an example in a fence": f"````md\n```\n{OTHER_TABLE}```\n````\n{TABLE}",
    "an unclosed comment in a fence": f"```\n<!-- x\n```\n{TABLE}",
    "a cell that ends in a line break": HEADER + ALIGNMENT_ROW + "| A-1 | open\n |\n" + SECOND_ROW,
    "prose, then a table with a title": f"{TABLE}\nAlso:\n\n| Others |\n{OTHER_TABLE}",
    "prose, then a boxed table": f"{TABLE}Also:\n+--+\n| x | y |\n+--+\n| 1 | 2 |\n+--+\n",
    "two tables without alignment rows": f"{HEADER}{FIRST_ROW}{SECOND_ROW}Also:\n| x | y | z |\n| 1 | 2 | 3 |\n",
    "a footer with a pipe": TABLE + "\nMade by scan | May\n\n|x| is the size.\n",
    "prose below no outer pipes": "Issue Key | État\n-|-\nA-1 | open\nA-2 |\n\nOr c | d.\n# E | F\nRun `a | b`\n",
    "a pipeline in a later fence": f"```\n{TABLE}```\n```\nls\n| sort\n```\n",
    "a second table with a narrow column": f"{TABLE}\n| # | Step |\n| - | ---- |\n| 1 | x |\n",
    "a second table with only narrow columns": f"{TABLE}\n## More\n\n| # | x |\n| - | - |\n| 1 | x |\n",
    "a wider table with no alignment row": f"{TABLE}\nAlso:\n\n| x | y | z |\n| 1 | 2 | 3 |\n",
    "a second table in a list item": f"{TABLE}\n- | A | B |\n  |---|---|\n  | 1 | 2 |\n",
    "a diagram and a formula": f"{TABLE}\nFlow:\n\n    a\n    |\n    b\n\n$$\n|x - y|\n$$\n",
    "an example row and links": f"{TABLE}\nAdd:\n\n    | A-9 | x |\n\n# See\n| [Docs](x) | [Blog](y) |\n",
    "a list below no outer pipes": "Issue Key | État\n-|-\nA-1 | open\nA-2 |\n\n- type: string | null\n",
    "psql's row count": "Issue Key | État\n---+---\nA-1 | open\nA-2 |\n(2 rows)\n",
    "a list directly below": f"{TABLE}- done\n",
    "a quote directly below": f"{TABLE}> done\n",
    "all in a fence": f"Here it is:\n```markdown\n{TABLE}```\n",
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_markdown_variants_parse_to_same_table(variant):
    assert read_table(TABLE_VARIANTS[variant], "f") == {"issue_key": "A-1,A-2", "état": "open,", "rows": EXPECTED_ROWS}


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        (r"| a \| b | c\|", ["a | b", "c|"]),
        (r"| C:\dir\\ | `a|b` |", [r"C:\dir\\", "`a|b`"]),
        ("| - | - |", ["-", "-"]),
        ("| -- | -- |", ["--", "--"]),
        ("| | 007 |", ["", "007"]),
        ("| > 5 | a\u2028b |", ["> 5", "a\u2028b"]),
    ],
)
def test_escapes_code_spans_and_dashes_are_parsed_as_cells(row, cells):
    assert read_table(f"| a | b |\n|---|---|\n| 1 | 2 |\n{row}\n", "f")["rows"][1] == dict(zip("ab", cells))


def test_empty_and_duplicate_headers_get_unique_names():
    table = read_table("| # | | Name | name | Rows | नाम |\n|-|-|-|-|-|-|\n|1|2|3|4|5|6|", "f")
    assert table["rows"] == [dict(zip(["#", "column_2", "name", "name_4", "rows", "नाम"], "123456"))]


def test_empty_table_has_no_rows_and_absent_table_is_none():
    assert read_table(HEADER + ALIGNMENT_ROW, "f") == {"issue_key": "", "état": "", "rows": []}
    assert read_table("Just a | b.\n\n---\n", "f") is None


def test_row_wider_than_header_is_rejected():
    with pytest.raises(InvalidWorkflowError, match=r"f:5: this row has 3 cells, and the header 2"):
        read_table(TABLE + "| A-3 | a | b |", "f")


@pytest.mark.parametrize(
    ("row", "last_line_number"),
    [
        ("| a | one\ntwo |\n", 4),
        ("| a | one\n\ntwo\nthree |\n", 6),
        ("| one\ntwo | b |\n", 4),
        ("| a\n | b |\n", 4),
        ("| a |\ntwo |\n", 4),
    ],
)
@pytest.mark.parametrize("following_rows", ["", FIRST_ROW])
def test_line_break_in_cell_is_rejected(row, last_line_number, following_rows):
    with pytest.raises(
        InvalidWorkflowError, match=f"^f:3: a cell has a line break, so this row runs on to line {last_line_number};"
    ):
        read_table(HEADER + ALIGNMENT_ROW + row + following_rows, "f")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{TABLE}warning: slow\n{FIRST_ROW}", "f:5: this line ends the table, but line 6 is a row"),
        (f"{TABLE}\n## More\n\n{FIRST_ROW}{SECOND_ROW}\n---\n", "f:6: this line ends the table, but line 8 is a row"),
        (f"{TABLE}note\n{FIRST_ROW}\n{OTHER_TABLE}", "f:5: this line ends the table, but line 6 is a row"),
        (f"{TABLE}```\nlog\n```\n{FIRST_ROW}", "f:7: this line ends the table, but line 8 is a row"),
        (f"{HEADER}{FIRST_ROW}note\n{FIRST_ROW}{SECOND_ROW}", "f:3: this line ends the table, but line 4 is a row"),
        ("| a | b\n|-|-\n| 1 | one\ntwo\n| 3 | 4\n", "f:4: this line ends the table, but line 5 is a row"),
        ("a | b\n-|-\n1 | one\ntwo\n3 | 4\n", "f:4: this line ends the table, but line 5 is a row"),
        ("a | b\n-|-\n1 | Up.\n\n3 | Down.\n", "f:4: this blank line ends the table, but line 5 is a row"),
        (f"{TABLE}A-3\n", 'f:5: "A-3" is directly below the table, and could be a row or prose; start a row'),
        (f"{HEADER}{ALIGNMENT_ROW}A-3\n\nText\n", 'f:3: "A-3" is directly below the table'),
        ("| a | b | c |\n|-|-|-|\n| 1 | 2 | 3 |\n4 | 5\n", r'f:4: "4 \| 5" is directly below the table'),
        ("| a |\n|-|\n| Acme Inc. |\nZeta Inc.\n", 'f:4: "Zeta Inc." is directly below the table'),
        ("a | b | c\n---|---\n1 | 2 | 3\n", "f:1: the header does not fit the row below it"),
        (f"| a | one\ntwo |\n{ALIGNMENT_ROW}{FIRST_ROW}{SECOND_ROW}", "f:2: the header does not fit the row below it"),
    ],
)
def test_layout_that_would_drop_rows_is_rejected(text, message):
    with pytest.raises(InvalidWorkflowError, match=f"^{message}"):
        read_table(text, "f")


def test_short_rows_are_not_parsed_as_multiline_row():
    assert read_table("| a | b | c |\n|-|-|-|\n| 1 |\n| 2 |\n| 3 | 4\n| 5 | 6 | 7 |\n", "f")["a"] == "1,2,3,5"


def test_padding_of_short_rows_is_limited_by_cell_count():
    with pytest.raises(InvalidWorkflowError, match="more than 2,000,000 cells"):
        read_table("|a" * 20_000 + "|\n|-|\n" + "|1|\n" * 20_000, "f")


@pytest.mark.parametrize(
    ("text", "frontmatter", "content"),
    [
        ("---\na: 1\n---\nBody\n---\nMore\n", {"a": 1}, "Body\n---\nMore\n"),
        ("\n--- \r\na: 1\r\n---\t\r\nBody\r\n", {"a": 1}, "Body\n"),
        ("---\na: |\n  ---\n...", {"a": "---\n"}, ""),
        ("---\n---\nBody", {}, "Body"),
    ],
)
def test_frontmatter_is_split_from_content(text, frontmatter, content):
    assert read_document(text, "f") == {"frontmatter": frontmatter, "content": content}


@pytest.mark.parametrize(
    "text",
    ["", "Title\n---\na: 1\n---\n", "---\na: 1\n", "---\nSome prose.\n---\n", "---\n**Bold**: prose\n---\n"],
)
def test_document_without_frontmatter_is_all_content(text):
    assert read_document(text, "f") == {"frontmatter": None, "content": text}


@pytest.mark.parametrize(("text", "line"), [("\n---\na: 1\ntitle: Fix: it\n---\n", 4), ("---\na:1\n---\n", 2)])
def test_invalid_frontmatter_error_reports_line_number(text, line):
    with pytest.raises(InvalidWorkflowError, match=f"^f:{line}: "):
        read_document(text, "f")


FUZZ_SETTINGS = settings(max_examples=int(os.environ.get("MARKOV_FUZZ_EXAMPLES", "200")))
FRAGMENTS = [*"|\\`\n\r\t :->#+'\"[{&*!%?\0é", "---\n", "```", "<!--", "-->", "a: ", "\\U", "|---|\n", "| a | b |\n"]
CELLS = st.text("ab é|`-:>#", max_size=6).map(lambda text: f"x{text}".strip())


@FUZZ_SETTINGS
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=40).map("".join))
def test_arbitrary_text_parses_or_raises_invalid_workflow_error(text):
    for source in (text, f"---\n{text}\n---\n", HEADER + ALIGNMENT_ROW + text):
        with contextlib.suppress(InvalidWorkflowError):
            document = read_document(source, "f")
            assert to_json(document) and len(document["content"]) <= len(source)
        with contextlib.suppress(InvalidWorkflowError):
            rows = (read_table(source, "f") or {"rows": []})["rows"]
            assert len({tuple(row) for row in rows}) <= 1


@FUZZ_SETTINGS
@given(st.lists(st.tuples(CELLS, CELLS), max_size=5), st.sampled_from(["| {} | {} |", "{} | {}", "|{}|{}"]))
def test_generated_table_round_trips(rows, layout):
    lines = [layout.format(*(cell.replace("|", "\\|") for cell in row)) for row in [("a", "b"), ("--", "--"), *rows]]
    assert read_table("\n".join(lines), "f")["rows"] == [dict(zip("ab", row)) for row in rows]
