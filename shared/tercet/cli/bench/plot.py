"""Results as a picture: a row for each workload, and a panel each for throughput and the two waits."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter

from tercet.cli.bench.results import Percentiles, Result
from tercet.cli.bench.table import format_number

_COLOURS = {"server": "#0b6fb8", "peer": "#e08a1e"}
_BAR = 0.36  # of a row
_LABEL: dict[str, Any] = {"textcoords": "offset points", "fontsize": 9}


def save(results: list[Result], path: Path) -> None:
    sides = results[0].sides
    figure = Figure(figsize=(12, 1.5 + len(results) * (0.3 + 0.27 * len(sides))), layout="constrained")
    rates, firsts, gaps = figure.subplots(1, 3, sharey=True)
    for row, result in enumerate(results):
        # Prompt tokens go many times faster, and on one scale would flatten the other bars.
        alike = [one for other in results if other.counts == result.counts for one in other.sides.values()]
        most = max(rate for one in alike for rate in one.tokens_per_s_by_round) or 1
        for place, (side, metrics) in enumerate(result.sides.items()):
            y, colour = row + _BAR * (place - (len(sides) - 1) / 2), _COLOURS[side]
            label = format_number(metrics.tokens_per_s)
            by_round = [rate / most for rate in metrics.tokens_per_s_by_round]
            label += f" ({result.ratio:.2f}x)" if result.ratio and side == "server" else ""
            label += f", {metrics.failed} failed" if metrics.failed else ""
            rates.barh(y, metrics.tokens_per_s / most, 0.9 * _BAR, color=colour)
            rates.plot(by_round, [y] * len(by_round), "|", color="#222222", markersize=5)
            rates.annotate(label, (max(by_round), y), (6, 0), va="center", **_LABEL)
            _spread(firsts, metrics.first_token_ms, y, colour)
            _spread(gaps, metrics.inter_token_ms, y, colour)

    names = [result.workload.name + ("\n(prompt tokens)" if result.counts == "prompt" else "") for result in results]
    rates.set_yticks(range(len(results)), names)
    scales = "\nprompt tokens have their own scale" if len({result.counts for result in results}) > 1 else ""
    rates.set(title="Throughput", xlabel=f"tokens/s; a tick for each round{scales}")
    rates.set(xticks=[], xlim=(0, 1.4), ylim=(len(results) - 0.5, -0.5))
    for axes, title in ((firsts, "First token"), (gaps, "Inter-token")):
        axes.set(title=title, xlabel="ms; the dot is p50, thick to p90, thin to p99")
        _scale(axes)
    for axes in (rates, firsts, gaps):
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x", color="#e6e6e6")
        axes.set_axisbelow(True)
    keys = [Patch(color=_COLOURS[side], label=f"{one.model} at {one.url}") for side, one in sides.items()]
    for text in figure.legend(handles=keys, loc="outside upper center", ncols=2, frameon=False).get_texts():
        text.set_parse_math(False)  # a model's name may hold a dollar sign
    figure.savefig(path, dpi=130)


def _spread(axes: Axes, times: Percentiles | None, y: float, colour: str) -> None:
    if times:
        axes.plot([times.p50, times.p99], [y, y], color=colour, linewidth=1)
        axes.plot([times.p50, times.p90], [y, y], color=colour, linewidth=4, solid_capstyle="butt")
        axes.plot(times.p50, y, "o", color=colour)
        axes.annotate(format_number(times.p50), (times.p50, y), (0, 5), ha="center", **_LABEL)


def _scale(axes: Axes) -> None:
    """Logarithmic where the times lie far apart. Chunks that came together have a gap of 0, which that cannot show."""
    if not axes.lines:
        axes.set_xticks([])
        return
    least, most = axes.dataLim.intervalx
    if least > 0 and most > 20 * least:
        axes.set(xscale="log", xlim=(least / 1.5, 1.5 * most))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if most < 1000 * least else (1,)))
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(0, 1.1 * most or 1)
