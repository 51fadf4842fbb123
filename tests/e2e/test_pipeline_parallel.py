"""`--pipeline-parallel-size`, with real processes on gloo. Each node is a command of its own, on loopback."""

import asyncio
import contextlib
import ipaddress

import grpc
import pytest
import torch

from tercet.v1 import worker_pb2 as pb
from tests.support.adapters import save_adapter
from tests.support.families import FAMILIES
from tests.support.models import save_tiny_llama
from tests.support.processes import Tercet, alive, free_port
from tests.support.tokenizers import save_sentencepiece_style
from tests.support.workers import ENDLESS, answers, begin, connect, greeting, ranks


def start(folder, model, *flags):
    flags = "--max-num-batched-tokens", 48, "--num-gpu-blocks-override", 512, *flags
    return Tercet(folder, "worker", model, *flags, environment={"CUDA_VISIBLE_DEVICES": ""})


def sequence(number, adapter="", **sampling):
    sampling = pb.Sampling(**{"max_tokens": 8, "logprobs": 0} | sampling)
    return pb.Sequence(id=number, prompt_token_ids=range(3, 43), sampling=sampling, adapter=adapter)


async def test_three_nodes_give_the_bits_of_one_rank_and_die_together(tmp_path):
    model = tmp_path / "model"
    sizes = {"vocab_size": len(save_sentencepiece_style(model)), "max_position_embeddings": 8192}
    base = save_tiny_llama(model, num_hidden_layers=5, tie_word_embeddings=True, **sizes)
    for seed in (1, 2):
        save_adapter(base, tmp_path / str(seed), seed)
    flags = "--max-loras", 1, "--lora-modules", f"a={tmp_path / '1'}", f"b={tmp_path / '2'}"
    group = *flags, "-pp", 3, "--nnodes", 3, "--master-port", free_port()
    with (
        start(tmp_path, model, *flags) as one,
        start(tmp_path, model, *group, "--node-rank", 2, "--headless") as last,
        start(tmp_path, model, *group) as leader,
        start(tmp_path, model, *group, "--node-rank", 1, "--kv-cache-memory-bytes", "1M") as middle,
    ):
        hello, (whole, split) = await greeting(one), [(await greeting(worker)).info for worker in (one, leader)]
        assert split.weights_fingerprint == whole.weights_fingerprint
        assert split.numerics_fingerprint == whole.numerics_fingerprint
        adapted = [sequence(8 + place, one.digest) for place, one in enumerate(hello.adapters.adapters)]
        tokens, *_ = expected = await answers(one, *adapted, sequence(10))
        assert len({tuple(tokens[number]) for number in (8, 9, 10)}) == 3
        assert await answers(leader, *adapted, sequence(10)) == expected

        nodes = leader, middle, last
        family = [rank for node in nodes for rank in node.descendants()]
        async with connect(leader) as call:
            await begin(call, ENDLESS)
            last.kill()
            assert [node.popen.wait(20) for node in (leader, middle)] == [1, 1]
        assert not any(map(alive, family))
        assert "Node 2" in leader.log
        assert not any("Traceback" in node.log for node in nodes)


async def test_stages_of_ranks_with_whole_experts_keep_to_loopback_and_notice_a_frozen_one(tmp_path):
    model = tmp_path / "model"
    save_sentencepiece_style(model)
    reference = FAMILIES["qwen3_moe"](model)
    flags = "-pp", 2, "-tp", 2, "--enable-expert-parallel", "--kernels", "reference", "--step-timeout", 3
    with start(tmp_path, model, *flags) as worker:
        async with connect(worker) as call, asyncio.timeout(60):
            await call.write(pb.GenerateRequest(starts=[asked := sequence(1, prompt_logprobs=0, max_tokens=1)]))
            updates = []
            while not any(update.finish_reason for update in updates):
                updates += (await call.read()).updates
            prompt = torch.tensor(asked.prompt_token_ids)
            expected = reference(prompt[None]).logits[0, :-1].log_softmax(-1).gather(1, prompt[1:, None])
            found = [place.logprobs[0] for update in updates for place in update.prompt_logprobs]
            assert found == pytest.approx(expected.flatten().tolist(), abs=1e-3)

            hosts = {connection.laddr.ip for rank in ranks(worker) for connection in rank.net_connections("inet")}
            assert hosts
            assert all(ipaddress.ip_address(host).is_loopback for host in hosts)

            ranks(worker)[3].suspend()
            with contextlib.suppress(grpc.aio.AioRpcError):
                while await call.read() is not grpc.aio.EOF:
                    pass
        assert "--step-timeout" in worker.log
