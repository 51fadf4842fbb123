"""Reading examples and scoring answers. tests/e2e/test_decisions.py runs the command against a server."""

import csv
import io
import json
import random

import pytest
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from tercet.cli.eval import examples, main
from tercet.cli.eval.scores import Prediction, score
from tercet.runtime.errors import StartupError

ROWS = [('Late, and "wet"; très mal', "shipping"), ("Charged\ntwice | again", "billing"), ("=1+1", "billing")]


def as_table(rows=ROWS, header=("text", "label"), **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows([header, *rows])
    return out.getvalue()


def as_lines(rows=ROWS):
    return "".join(json.dumps({"text": text, "label": label}, ensure_ascii=False) + "\n" for text, label in rows)


def read(tmp_path, content, options=(), encoding=None):
    (path := tmp_path / "examples").write_bytes(content if isinstance(content, bytes) else content.encode())
    return examples.read(path, examples.Columns("text", "label"), encoding, options)


SAVED = {
    "plain": as_table(),
    "with a byte order mark": as_table().encode("utf-8-sig"),
    "as Unicode text": as_table(delimiter="\t").encode("utf-16"),
    "semicolons": as_table(delimiter=";"),
    "bars, all quoted": as_table(delimiter="|", quoting=csv.QUOTE_ALL),
    "a line that names the separator": "sep=;\r\n" + as_table(delimiter=";"),
    "an old Mac's line ends": as_table(lineterminator="\n").replace("\n", "\r"),
    "Windows' line ends in a cell": as_table(lineterminator="\n").replace("\n", "\r\n"),
    "a title and empty rows": 'Tickets, "May"\n,\n' + as_table([ROWS[0], ("", ""), *ROWS[1:], (), ("", "")]),
    "other columns": as_table([("", b, 7, a, "") for a, b in ROWS], ("", " Label", "id", "TEXT ", "")),
    "labels as typed": as_table([*ROWS[:2], (ROWS[2][0], " \uff22illing.\xa0")]),
    "two files joined": as_table(ROWS[:1]) + "\ufeff" + as_table(ROWS[1:]),
    "JSON lines": as_lines(),
    "JSON lines from Windows": ("\n" + as_lines().replace("\n", "\r\n\r\n")).encode("utf-16"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_it_is_saved(tmp_path, way):
    assert [(state, label) for _, state, label in read(tmp_path, SAVED[way])] == ROWS


def test_a_stated_encoding(tmp_path):
    assert read(tmp_path, as_table().encode("cp1252"), encoding="cp1252")[0].state == ROWS[0][0]


def test_labels_are_spelt_as_the_options_are(tmp_path):
    found = read(tmp_path, as_lines([({"a": 1}, True), ("b", 2.0), ("c", "TRUE"), ("d", 2)]), ["True", "2"])
    assert found == [("line 1", {"a": 1}, "True"), ("line 2", "b", "2"), ("line 3", "c", "True"), ("line 4", "d", "2")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("text,label\n", "no examples"),
        (b"PK\x03\x04\xff", "a workbook; save the sheet as CSV"),
        (as_table().encode("cp1252"), "line 2 is not UTF-8; .* --encoding"),
        (as_table(header=("body", "label")), "no header with .*--text-column.* starts with .body,label"),
        (as_table(header=("text", "label", "Label")), "row 1 has .label. twice"),
        (as_table() + "late, wet,shipping\n", "row 5 has more cells than the header"),
        (as_table() + '"open,billing\nnext,billing\n', "row 5 has a stray quote"),
        (as_table() + "\nTotal\n", "row 6 has nothing under .label."),
        (as_table() + ",billing\n", "row 5 has nothing under .text."),
        (as_table(ROWS[1:]), "its only label is .billing."),
        (as_table([("t", n) for n in range(30)]), "row 28 has a label too many"),
        (as_lines() + '{"text": "a",\n', "line 4 is not one JSON object"),
        (as_lines() + '{"text": "a"}\n', "line 4 is not an object with"),
        (as_lines([("a", ["x", "y"])]), "line 1 has several labels"),
        (as_lines([("a", None)]), "line 1 has nothing under .label."),
        (as_lines() + "[" * 100_000, "line 4 is not one JSON object"),
        ('[\n {"text": "a", "label": "b"}]', "one JSON list"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_file_that_cannot_be_read_names_the_row_and_the_cause(tmp_path, content, message):
    with pytest.raises(StartupError, match=message):
        read(tmp_path, content)


def test_a_label_that_is_no_option(tmp_path):
    with pytest.raises(StartupError, match=r"row 3 has the label .billing., which no --option names"):
        read(tmp_path, as_table(), ["shipping", "biling"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--option", "a", "b", "c"], "once for each option"),
        (["--option", "a", "--option", "A"], "the same name"),
        (["--option", "a", "b"], "2 to 26"),
    ],
)
def test_options_that_make_no_question(flags, message):
    with pytest.raises(StartupError, match=message):
        main.run(["absent.csv", "--question", "Which?", *flags])


def test_scores_are_scikit_learns():
    rng, names = random.Random(0), ["a", "b", "c"]
    weights = [[rng.random() ** 3 for _ in names] for _ in range(300)]
    shares = [[weight / sum(row) for weight in row] for row in weights]
    labels = [rng.choices(names, [one**0.5 for one in row])[0] for row in shares]
    choices = [names[row.index(max(row))] for row in shares]
    predictions = [Prediction(a, dict(zip(names, b, strict=True)), 0.5) for a, b in zip(choices, shares, strict=True)]
    found, right = score(labels, predictions), [a == b for a, b in zip(labels, choices, strict=True)]

    assert found.accuracy == pytest.approx(metrics.accuracy_score(labels, choices))
    assert found.accuracy_interval == pytest.approx(binomtest(sum(right), 300).proportion_ci(method="wilson"))
    assert found.log_loss == pytest.approx(metrics.log_loss(labels, shares))
    assert found.brier_score == pytest.approx(metrics.brier_score_loss(labels, shares))
    assert [[*row.values()] for row in found.confusion.values()] == metrics.confusion_matrix(labels, choices).tolist()
    accuracies, probabilities = calibration_curve(right, [*map(max, shares)], n_bins=10)
    assert [one.accuracy for one in found.bins] == pytest.approx(accuracies)
    assert [one.probability for one in found.bins] == pytest.approx(probabilities)
    counts = [one.count for one in found.bins]
    assert found.calibration_error == pytest.approx(abs(accuracies - probabilities) @ counts / 300)
