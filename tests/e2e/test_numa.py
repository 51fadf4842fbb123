"""A real worker that takes two of this machine's CPUs for two NUMA nodes."""

import os
import sys

from tests.support.models import save_tiny_llama
from tests.support.numa import machine
from tests.support.processes import Process, Tercet, free_port
from tests.support.tokenizers import save_sentencepiece_style
from tests.support.workers import answers, greeting, ranks

ON_TWO_NODES = """
import os, sys
from pathlib import Path
from tercet.cli.main import main
from tercet.runtime import numa
from tercet_worker.distributed import placement
os.sched_setaffinity(0, {cpus})
numa._SYSTEM, numa._PROCESS = Path("system"), Path("self")
placement._LAYER_BYTES_PER_RANK = 1
main()
"""


class Worker(Process):
    def ready(self):
        return self.wait_for(" is on ")


async def test_two_nodes_get_two_bound_ranks_which_answer_as_tp_2_does(tmp_path):
    model, cpus, port = tmp_path / "model", sorted(os.sched_getaffinity(0))[:2], free_port()
    save_tiny_llama(model, vocab_size=len(save_sentencepiece_style(model)), max_position_embeddings=8192)
    machine(tmp_path, {0: cpus[:1], 1: cpus[1:]})
    flags = "worker", model, "--kernels", "cpu", "--num-threads", 4, "--kv-cache-memory-bytes", "8M"
    command = [sys.executable, "-c", ON_TWO_NODES.format(cpus=cpus), *flags, "--port", port]
    with Worker(command, tmp_path, port) as chosen, Tercet(tmp_path, *flags, "-tp", 2) as given:
        assert await answers(chosen) == await answers(given)
        assert (await greeting(chosen)).info.numerics_fingerprint == (await greeting(given)).info.numerics_fingerprint
        assert "On 2 NUMA nodes, this worker runs 2 tensor-parallel ranks" in chosen.log
        assert "cannot share memory" not in chosen.log
        found = [{tuple(os.sched_getaffinity(thread.id)) for thread in rank.threads()} for rank in ranks(chosen)]
        assert found == [{(cpu,)} for cpu in cpus]
