"""What the stages of a pipeline tell each other as they load."""

from dataclasses import asdict
from typing import Any

from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.ring import Ring
from tercet_worker.kv_cache import spec
from tercet_worker.loading.checkpoint import StoredWeights
from tercet_worker.models.base import CausalModel
from tercet_worker.models.pipeline_stage import PipelineStage


def check_model(config: EngineConfig, *, native: bool) -> None:
    if config.model.pooling:
        raise StartupError("A model that pools cannot be a pipeline; set --pipeline-parallel-size to 1.")
    if not native:
        raise StartupError(
            f"This {config.model.hf_config.get('model_type')} model runs through transformers, which Tercet cannot "
            "split; set --pipeline-parallel-size to 1."
        )


def join_stages(own: CausalModel, checkpoint: StoredWeights | None, ring: Ring) -> PipelineStage:
    """Afterwards `checkpoint` counts every stage's tensors as taken, so it has the digest that one rank's would."""
    first, *others = ring.gather(f"{own.kernels.name} kernels in {own.kernels.dtype}")
    if other := next((other for other in others if other != first), None):
        raise StartupError(f"One stage has {first}, and another {other}; set --kernels and --dtype.")
    if checkpoint:
        for checksums, unread in ring.gather((checkpoint.checksums, list(checkpoint.names))):
            checkpoint.merge(checksums, set(unread))
    stages = ring.gather([(type(one).__name__, asdict(one)) for one in own.cache_specs])
    return PipelineStage(own, ring, [[_read_spec(*one) for one in specs] for specs in stages])


def _read_spec(kind: str, fields: dict[str, Any]) -> spec.KVCacheSpec:
    found: spec.KVCacheSpec = getattr(spec, kind)(**{name: _with_tuples(value) for name, value in fields.items()})
    return found


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
