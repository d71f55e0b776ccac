"""Detection of ambiguous decimal separators and total rows in tables."""

import pytest

from markov import InvalidWorkflowError
from markov_ext.formats.csv_table import read_csv
from markov_ext.formats.markdown import read_table


def read_amounts(text, **options):
    reader = read_table if text.startswith("|") else read_csv
    return [row["amount"] for row in reader(text, "f", options)["rows"]]


@pytest.mark.parametrize(
    ("text", "line_number", "reason"),
    [
        ("name;amount\na;980\nb;1.234\n", 3, 'the cells are separated by ";"'),
        ("rate\tamount\n12,5\t980\n1\t1.234\n", 3, 'line 2 has "12,5"'),
        ("name,amount\na,1.234.567\nb,1.234\n", 3, 'line 2 has "1.234.567"'),
        ("| rate | amount |\n|-|-|\n| 12,5 | 980 |\n| 1 | 1.234 |\n", 4, 'line 3 has "12,5"'),
    ],
)
def test_ambiguous_number_requires_decimal_separator_option(text, line_number, reason):
    with pytest.raises(
        InvalidWorkflowError, match=f'^f:{line_number}: "1.234" could mean 1234, since {reason}; set decimal_sep'
    ):
        read_amounts(text)
    assert read_amounts(text, decimal_separator=",")[1] == "1234"
    assert read_amounts(text, decimal_separator=".")[1] == "1.234"


@pytest.mark.parametrize("text", ["name,amount\na,1.234\n", "name;amount\na;1.234\nb;0.5\n"])
def test_unambiguous_decimal_point_requires_no_option(text):
    assert read_amounts(text)[0] == "1.234"


def test_decimal_comma_converts_only_numbers():
    cells = {"-1.234,5": "-1234.5", "1\xa0234,50": "1234.50", "0,5": "0.5", "1.234.567": "1234567"}
    cells.update((text, text) for text in ("007", "15.01.2024", "192.168.100.200", "a,b", "1.5"))
    text = "name;amount\n" + "".join(f"x;{cell}\n" for cell in cells)
    assert read_amounts(text, decimal_separator=",") == list(cells.values())


@pytest.mark.parametrize(
    ("text", "line_number"),
    [
        ("name,amount\na,1\nb,2.5\nTotal,3.5\n", 4),
        ("name,amount\nGrand total:,3.5\na,1\nb,2.5\n", 2),
        ("name,amount\na,1\nb,2.5\n,3.5\n", 4),
        ("name,amount\na,1\nSubtotal,1\nb,2.5\nSubtotal,2.5\nSumme,3.5\n", 3),
        ("| name | amount |\n|-|-|\n| a | 1 |\n| b | 2.5 |\n| **Total** | **3.5** |\n", 5),
    ],
)
def test_total_row_requires_total_row_option(text, line_number):
    with pytest.raises(
        InvalidWorkflowError, match=f"^f:{line_number}: this row looks like a total, .* set total_row: drop or"
    ):
        read_amounts(text)
    assert read_amounts(text, total_row="drop") == ["1", "2.5"]
    assert "3.5" in " ".join(read_amounts(text, total_row="keep"))


@pytest.mark.parametrize("last_row", ["Total SA,7", "c,3"])
def test_total_row_detection_requires_label_and_sum(last_row):
    assert len(read_amounts(f"name,amount\na,1\nb,2\n{last_row}\n")) == 3


def test_joined_csv_column_quotes_a_cell_with_a_comma():
    assert read_csv("name;amount\na;12,5\nb;3\n", "f")["amount"] == '"12,5",3'
