"""`--cpu-experts`: sets up the second back end, and refuses what the flag cannot serve."""

import logging
from dataclasses import replace

from tercet.runtime import resources
from tercet.runtime.errors import StartupError
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.group import SINGLE_RANK, ParallelGroup
from tercet_worker.kernels.base import Kernels
from tercet_worker.kernels.operations.experts import ExpertOperations
from tercet_worker.kernels.operations.host_experts import HostExperts
from tercet_worker.layers.expert_weights import is_routed_expert
from tercet_worker.loading import backends, sizing
from tercet_worker.loading.checkpoint import StoredWeights

_log = logging.getLogger(__name__)
_NO_EXPERTS = "--cpu-experts needs a mixture of experts, and this model has none; drop it."


def attach(
    config: EngineConfig, checkpoint: StoredWeights | None, kernels: Kernels, group: ParallelGroup
) -> StoredWeights | None:
    """Before the model is built. Returns the weights that are left for the device, to be counted and not read."""
    if kernels.device.type == "cpu" and not config.like_a_gpu:
        cause = "--kernels cpu uses none" if config.kernels == "cpu" else "torch sees none"
        raise StartupError(f"--cpu-experts runs the rest of a model on an NVIDIA GPU, and {cause}; drop it.")
    experts = checkpoint and checkpoint.subset(is_routed_expert)
    if experts and not experts.num_values:
        raise StartupError(_NO_EXPERTS)
    threads = max(1, (config.num_threads or resources.cores()) // group.size)  # stages compute in turn
    on_host = replace(config, kernels="cpu", num_threads=threads, block_size=16, gpu_memory_utilization=1.0)
    host = backends.choose(on_host, kernels.dtype, SINGLE_RANK)
    try:
        sizing.check_fit(on_host, experts, host.dtype, host.device, group)
    except StartupError:
        raise StartupError(
            f"The experts need more than this machine's {resources.memory_bytes() / 1e9:.0f} GB of memory; "
            "quantize them, or drop --cpu-experts and raise --tensor-parallel-size."
        ) from None
    kernels.operations_in_use[ExpertOperations] = HostExperts(kernels, host)
    kernels.hardware += f", experts on {host.hardware}"  # the numerics fingerprint covers this
    return checkpoint and checkpoint.subset(lambda name: not is_routed_expert(name))


def report(kernels: Kernels, group: ParallelGroup) -> None:
    """After it is built: random weights have no names to tell by. A stage of a pipeline may be all dense layers."""
    operations = kernels.operations(ExpertOperations)
    assert isinstance(operations, HostExperts)
    if group.all_reduce_min(not operations.host_bytes, kernels.device):
        raise StartupError(_NO_EXPERTS)
    _log.info("Holding %.0f MB of experts in host memory", operations.host_bytes / 1e6)
