"""A report as a picture: accuracy, a reliability diagram, and how often each option is chosen."""

import textwrap
import warnings
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tercet.cli.eval.scores import Report
from tercet.cli.eval.table import times_chosen
from tercet.cli.terminal import one_line

_COLOURS = {"labels": "#9a9a9a", "one order": "#e08a1e", "averaged": "#0b6fb8"}
_BAR = 0.27  # of a row
_NAME_WIDTH, _NAME_LINES = 24, 2


def save(report: Report, path: Path) -> None:
    count, names = len(report.examples), [*report.options]
    figure = Figure(figsize=(13, max(4.6, 1.5 + 0.4 * len(names))), layout="constrained")
    accuracy, reliability, chosen = figure.subplots(1, 3, width_ratios=(2, 3, 3))
    shares = {"labels": [sum(report.averaged.confusion[name].values()) / count for name in names]}
    for way, scores in report.ways.items():
        (low, high), colour = scores.accuracy_interval, _COLOURS[way]
        accuracy.bar(way, scores.accuracy, 0.6, color=colour)
        accuracy.vlines(way, low, high, color="#222222")
        accuracy.text(way, high + 0.01, f"{scores.accuracy:.0%}", ha="center")
        x, y = [one.probability for one in scores.bins], [one.accuracy for one in scores.bins]
        reliability.plot(x, y, color=colour, label=f"{way}: error {scores.calibration_error:.2f}")
        reliability.scatter(x, y, [12 + 300 * one.count / count for one in scores.bins], colour, clip_on=False)
        shares[way] = [times_chosen(scores, name) / count for name in names]
    for place, (way, own) in enumerate(shares.items()):
        chosen.barh([row + (place - 1) * _BAR for row in range(len(names))], own, _BAR, color=_COLOURS[way], label=way)

    accuracy.axhline(report.majority_accuracy, color="#555555", linestyle=":", label="the most common label")
    accuracy.set(title="Accuracy, with its 95% interval", ylim=(0, 1.08))
    reliability.plot([0, 1], [0, 1], color="#555555", linestyle=":")
    reliability.set(title="Calibration", xlabel="the answer's probability", ylabel="right", xlim=(0, 1), ylim=(0, 1))
    wrapped = [textwrap.fill(one_line(name), _NAME_WIDTH, max_lines=_NAME_LINES, placeholder="...") for name in names]
    chosen.set_yticks(range(len(names)), wrapped, parse_math=False)  # a label may hold a dollar sign
    chosen.set(title=f"Order changes {report.order_sensitivity:.0%} of the answers", xlabel="chosen")
    chosen.invert_yaxis()
    for axis in (accuracy.yaxis, reliability.xaxis, reliability.yaxis, chosen.xaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    for axes in (accuracy, reliability, chosen):
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=3, frameon=False)
    figure.suptitle(f"{one_line(report.model)} on {count:,} examples", parse_math=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the font lacks some scripts, and would warn of each character
        figure.savefig(path, dpi=130)
