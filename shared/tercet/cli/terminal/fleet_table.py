"""A fleet as text."""

from typing import Any

from tercet.cli.terminal.screen import one_line


def table(url: str, fleet: dict[str, Any]) -> str:
    redis = f", Redis {fleet['redis']}" if fleet["redis"] else ""
    heading = one_line(f"Tercet {fleet['version']} at {url}: {fleet['in_progress']} in progress{redis}")
    models = [
        {
            "MODEL": model["name"],
            "TASK": model["task"],
            "STATE": "ready" if model["ready"] else "not ready",
            "RENDERS": model["renders"],
            "WORKERS": sum(worker["model"] == model["name"] for worker in fleet["workers"]),
            "BACKLOG": model["backlog"],
        }
        for model in fleet["models"]
    ]
    workers = [
        {
            "WORKER": worker["id"],
            # With one model the column would say nothing, and would push the table past 80 characters.
            **({"MODEL": worker["model"]} if len(models) > 1 else {}),
            "STATE": worker["state"],
            "RUNNING": worker["running"],
            "WAITING": worker["waiting"],
            "CACHE": f"{worker['kv_cache_usage']:.0%}",
            "PROMPT/S": _rate(worker["prompt_tokens_per_s"]),
            "OUTPUT/S": _rate(worker["generated_tokens_per_s"]),
        }
        for worker in fleet["workers"]
    ]
    return "\n\n".join([heading, *(_align(rows) for rows in (models, workers) if rows)])


def _rate(tokens_per_s: float | None) -> str:
    return "-" if tokens_per_s is None else f"{tokens_per_s:.0f}"


def _align(rows: list[dict[str, object]]) -> str:
    columns = []
    for title in rows[0]:
        cells = [title, *(one_line(row[title]) for row in rows)]
        pad = str.ljust if title in ("MODEL", "TASK", "STATE", "WORKER") else str.rjust
        columns.append([pad(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(line) for line in zip(*columns, strict=True))
