"""A report as text."""

from collections.abc import Sequence

from tercet.cli.eval.scores import Report, Scores
from tercet.cli.terminal import one_line


def table(report: Report) -> str:
    ways, count = report.ways, len(report.examples)
    measures = [
        ["", *ways],
        ["accuracy (95% interval)", *map(_accuracy, ways.values())],
        ["calibration error", *(f"{one.calibration_error:.3f}" for one in ways.values())],
        ["Brier score", *(f"{one.brier_score:.3f}" for one in ways.values())],
        ["log loss", *(f"{one.log_loss:.3f}" for one in ways.values())],
        ["label mass", *(f"{one.label_mass:.3f}" for one in ways.values())],
    ]
    options = [["option", "examples", *(f"{way}: right / chosen" for way in ways)]]
    for name, answers in report.one_order.confusion.items():
        cells = (f"{one.confusion[name][name]} / {times_chosen(one, name)}" for one in ways.values())
        options.append([one_line(name), str(sum(answers.values())), *cells])
    return "\n\n".join(
        [
            f"{one_line(report.model)} on {count:,} examples",
            _markdown(measures),
            _markdown(options),
            f"The order of the options changes the answer for {report.order_sensitivity:.1%} of the examples.\n"
            f"Always giving the most common label would be right for {report.majority_accuracy:.1%}.",
        ]
    )


def times_chosen(scores: Scores, option: str) -> int:
    return sum(answers[option] for answers in scores.confusion.values())


def _accuracy(scores: Scores) -> str:
    low, high = scores.accuracy_interval
    return f"{scores.accuracy:.1%} ({low:.1%} to {high:.1%})"


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = ([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])] for first, *rest in rows)
    title, *lines = (f"| {' | '.join(cells)} |" for cells in padded)
    return "\n".join([title, f"| {' | '.join('-' * width for width in widths)} |", *lines])
