"""`GET /v1/fleet`: the models and workers that this gateway sees, for the playground and `tercet status`."""

from fastapi import APIRouter, Request, Response

from tercet import __version__
from tercet.v1.model_pb2 import ModelCard
from tercet.v1.worker_pb2 import ROLE_DECODE, ROLE_PREFILL
from tercet_gateway.fleet.model import WorkerSource, task_name
from tercet_gateway.fleet.worker_state import WorkerState
from tercet_gateway.protocol.schema import Json
from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.web.auth import require_admin
from tercet_gateway.web.responses import json_response

router = APIRouter()


@router.get("/v1/fleet")
async def view_fleet(http: Request) -> Response:
    """Only for admins, since it shows when other tenants are busy. It holds no addresses."""
    gateway = require_admin(http, "see the fleet")
    cards = {card.names[0]: card for card in gateway.fleet.cards().values()}
    workers = sorted(gateway.fleet.connected(), key=lambda worker: (worker.info.model.names[0], int(worker.engine)))
    standby, weights = gateway.fleet.standby_workers(), gateway.fleet.weights
    redis = ("up" if gateway.admission.limiter.shared else "down") if gateway.settings.redis_url else None
    return json_response(
        {
            "version": __version__,
            "in_progress": gateway.in_progress,
            "redis": redis,
            "models": [_model(gateway, name, card) for name, card in cards.items()],
            "weights": gateway.fleet.spec.weights,
            "open_versions": {name: list(weights.open(name, own)) for name, own in gateway.fleet.spec.weights.items()},
            "workers": [_worker(worker, worker in standby) for worker in workers],
        }
    )


def _model(gateway: Gateway, name: str, card: ModelCard) -> Json:
    return {
        "name": name,
        "task": task_name(card.task),
        "ready": gateway.is_open and gateway.fleet.healthy(name),
        "hidden": name in gateway.fleet.spec.hidden,
        "renders": sum(render.names[0] == name for render in gateway.fleet.renders()),
        "backlog": gateway.fleet.waiting_sequences(name),
    }


def _worker(worker: WorkerState, standby: bool) -> Json:
    info, load, source = worker.info, worker.load, WorkerSource.of(worker.info)
    available = "standby" if standby else "ready"
    # A worker reports after each step, and the first step of a long prompt takes seconds.
    unreported = min(max(0, worker.sequences - load.num_waiting), info.max_num_seqs)
    return {
        "id": info.id,
        "model": info.model.names[0],
        "engine": int(worker.engine),
        "checkpoint": source.checkpoint,
        "revision": source.revision or None,
        "fingerprint": source.fingerprint,
        "role": {ROLE_PREFILL: "prefill", ROLE_DECODE: "decode"}.get(worker.role, "both"),
        "state": "draining" if not worker.accepting else "silent" if worker.silent else available,
        "running": load.num_running or unreported,
        "waiting": load.num_waiting,
        "pending_prompt_tokens": worker.unread_tokens,
        "kv_cache_usage": load.kv_cache_usage,
        "kv_cache_tokens": info.num_blocks * info.block_size,
        "prompt_tokens": load.prompt_tokens,
        "generated_tokens": load.generated_tokens,
    }
