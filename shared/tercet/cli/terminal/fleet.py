"""A sample of `GET /v1/fleet`, with the rates since an earlier one."""

import time
from typing import Any, NamedTuple

from tercet.cli.terminal.client import Client

ROUTE = "/v1/fleet"


class Sample(NamedTuple):
    fleet: dict[str, Any]  # the gateway's reply, with `ready`, and two rates for each worker
    taken_s: float
    complaint: str | None  # why it is not ready


def sample(client: Client, earlier: Sample | None = None) -> Sample:
    fleet, now = client.get(ROUTE), time.monotonic()
    before = {worker["id"]: worker for worker in earlier.fleet["workers"]} if earlier else {}
    with client.expecting(ROUTE):
        for worker in fleet["workers"]:
            old = before.get(worker["id"])
            for total in ("prompt_tokens", "generated_tokens"):
                grown = worker[total] - old[total] if old else -1
                worker[f"{total}_per_s"] = round(grown / (now - earlier.taken_s), 1) if earlier and grown >= 0 else None
        unready = ", ".join(model["name"] for model in fleet["models"] if not model["ready"])
        complaint = (
            f"it cannot serve {unready}" if unready else None if fleet["models"] else "it has found no model yet"
        )
        return Sample(fleet | {"ready": complaint is None}, now, complaint)
