import csv
import io

import pytest

from tercet_gateway.api.server.usage import _as_csv
from tercet_gateway.usage.records import Counts, Row


def cells(name, delimiter=","):
    text = _as_csv([(Row("2026-01-31", "t", "k", name), Counts(1, 2, 3, 4))]).decode("utf-8-sig")
    return [cell for row in list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))[1:] for cell in row]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@A1", "\t=1", " =1", "007", "1e5", "TRUE", "mar-1", "'a"])
def test_a_name_that_would_not_stay_text_is_marked(name):
    assert cells(name)[3].startswith("'")
    assert cells(name)[3].replace("'", "") == name.replace("'", "")


@pytest.mark.parametrize("name", ["", "Qwen/Qwen3-0.6B", "marketing", 'a,"b"\nc', "thé"])
def test_other_names_are_as_they_are(name):
    assert cells(name) == ["2026-01-31", "t", "k", name, "1", "2", "3", "4"]


@pytest.mark.parametrize("delimiter", ";\t")
def test_no_formula_appears_under_another_delimiter(delimiter):
    assert not [cell for cell in cells("a;=1+1;\t@b\n-c", delimiter) if cell.startswith(("=", "+", "-", "@"))]
