"""Results as text."""

from collections.abc import Iterator

from tercet.cli.bench.results import Percentiles, Result

_BUSY_CLIENT = 0.8  # of a core


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}"


def table(results: list[Result]) -> str:
    """In Markdown, padded so that it reads in a terminal too."""
    titles = ["workload", "side", "failed", "tokens/s", "ratio", "first token ms", "inter-token ms"]
    rows = [
        [
            result.workload.name,
            side,
            f"{metrics.failed}/{metrics.requests}",
            format_number(metrics.tokens_per_s),
            "" if side == "peer" else "-" if result.ratio is None else f"{result.ratio:.2f}x",
            _spread(metrics.first_token_ms),
            _spread(metrics.inter_token_ms),
        ]
        for result in results
        for side, metrics in result.sides.items()
    ]
    unused = () if results[0].peer else ("side", "ratio")
    columns = [_pad(column) for column in zip(titles, *rows, strict=True) if column[0] not in unused]
    lines = [f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True)]
    prefills = ", ".join(result.workload.name for result in results if result.counts == "prompt")
    counted = f"output tokens, or prompt tokens for {prefills}" if prefills else "output tokens"
    return "\n".join([*lines, "", f"Times are p50 / p90 / p99. Rates count {counted}."])


def _spread(times: Percentiles | None) -> str:
    return " / ".join(map(format_number, (times.p50, times.p90, times.p99))) if times else "-"


def _pad(column: tuple[str, ...]) -> list[str]:
    width = max(map(len, column))
    title, *cells = (cell.ljust(width) if column[0] in ("workload", "side") else cell.rjust(width) for cell in column)
    return [title, "-" * width, *cells]


def warnings(results: list[Result]) -> Iterator[str]:
    for result in results:
        for metrics in result.sides.values():
            where = f"{result.workload.name} at {metrics.url}"
            for failed in metrics.failures:
                yield f"{where}: {failed.count} of {metrics.requests} failed ({failed.kind}: {failed.example})."
            if metrics.client_cpu_share > _BUSY_CLIENT:
                yield f"{where}: the client used {metrics.client_cpu_share:.0%} of a core, and may have set the pace."
