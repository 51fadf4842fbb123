"""`--tensor-parallel-size`, with real processes."""

import asyncio
import contextlib
import ipaddress
import signal

import grpc
import pytest

from tercet.v1 import worker_pb2 as pb
from tests.support.models import save_tiny_llama
from tests.support.processes import Tercet, alive, eventually
from tests.support.tokenizers import save_sentencepiece_style
from tests.support.workers import ENDLESS, answers, begin, connect, ranks

QUICK_START = "--kernels", "reference"


def save(folder, **changes):
    vocab_size = len(save_sentencepiece_style(folder)) | 1
    save_tiny_llama(folder, vocab_size=vocab_size, max_position_embeddings=8192, **changes)
    return folder


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save(tmp_path_factory.mktemp("tiny"), attention_bias=True, mlp_bias=True)


def start(folder, model, size, *flags):
    (folder / "temporary").mkdir(exist_ok=True)
    flags = ("--tensor-parallel-size", size, "--max-num-batched-tokens", 48, "--num-gpu-blocks-override", 512, *flags)
    environment = {"TMPDIR": str(folder / "temporary"), "CUDA_VISIBLE_DEVICES": ""}
    return Tercet(folder, "worker", model, "--host", "127.0.0.1", *flags, environment=environment)


@pytest.fixture(scope="module")
def pair(tmp_path_factory, tiny):
    """For tests that leave it alive."""
    with start(tmp_path_factory.mktemp("pair"), tiny, 2, "--step-timeout", 2) as worker:
        yield worker


async def assert_alike(one, two):
    tokens, endings, logprobs = await answers(one)
    assert [len(tokens[number]) for number in range(1, 8)] == [24, 24, 24, 24, 0, 24, 0]
    assert len(logprobs) == 5 * 24 + 99
    assert await answers(two) == (tokens, endings, pytest.approx(logprobs, abs=5e-3))
    assert "Traceback" not in two.log


async def test_two_ranks_give_the_answers_of_one(tmp_path, tiny, pair):
    with start(tmp_path, tiny, 1) as one:
        await assert_alike(one, pair)
        assert not ranks(one)[0].net_connections("inet")


async def test_ranks_can_outnumber_key_value_heads(tmp_path):
    model = save(tmp_path / "model", num_key_value_heads=1)
    with start(tmp_path, model, 1) as one, start(tmp_path, model, 2) as two:
        await assert_alike(one, two)


async def test_idle_ranks_sleep_and_keep_to_loopback(pair):
    def cpu_seconds():
        return sum(sum(rank.cpu_times()[:2]) for rank in ranks(pair.ready()))

    before = cpu_seconds()
    await asyncio.sleep(1)
    assert cpu_seconds() - before < 0.2
    hosts = {connection.laddr.ip for rank in ranks(pair) for connection in rank.net_connections("inet")}
    assert hosts
    assert all(ipaddress.ip_address(host).is_loopback for host in hosts)


async def test_a_frozen_rank_is_a_stuck_engine_even_when_idle(pair):
    async with connect(pair) as call:
        (frozen := ranks(pair)[1]).suspend()
        try:
            async with asyncio.timeout(30):
                while await call.read() is not grpc.aio.EOF:
                    pass
        finally:
            frozen.resume()
    assert "--step-timeout" in pair.log
    async with asyncio.timeout(30):
        while True:
            with contextlib.suppress(grpc.aio.AioRpcError):
                async with connect(pair) as call:
                    return await begin(call, ENDLESS)


def assert_ends(worker, family, folder):
    assert worker.popen.wait(20) == 1
    assert not any(map(alive, family))
    assert not [path for path in (folder / "temporary").rglob("*") if path.is_file()]


@pytest.mark.parametrize(("victim", "when"), [(1, "starting"), (1, "idle"), (0, "in a collective")])
async def test_the_death_of_a_rank_ends_the_worker(tmp_path, tiny, victim, when):
    with start(tmp_path, tiny, 2, *QUICK_START) as worker:
        eventually(lambda: len(worker.descendants()) == 2)
        family = ranks(worker)
        async with contextlib.nullcontext() if when == "starting" else connect(worker) as call:
            if when == "in a collective":
                await begin(call, ENDLESS)
                family[victim].suspend()  # the other runs on until it needs this one
                await asyncio.sleep(0.2)
            family[victim].kill()
            assert_ends(worker, family, tmp_path)
        assert f"Rank {victim} of the engine" in worker.log


async def test_ranks_do_not_outlive_the_grpc_process(tmp_path, tiny):
    with start(tmp_path, tiny, 2, *QUICK_START) as worker:
        async with connect(worker) as call:
            await begin(call, ENDLESS)
            waiting, frozen = ranks(worker)
            frozen.suspend()
            try:
                await asyncio.sleep(0.2)
                worker.popen.kill()
                eventually(lambda: not alive(waiting))
            finally:
                frozen.resume()
            eventually(lambda: not alive(frozen))
        assert "Traceback" not in worker.log


async def test_a_signal_to_every_process_lets_a_sequence_finish(tmp_path, tiny):
    """As systemd sends it."""
    with start(tmp_path, tiny, 2, *QUICK_START) as worker:
        async with connect(worker) as call, asyncio.timeout(120):
            await begin(call, ENDLESS)
            for process in (*(family := ranks(worker)), worker.popen):
                process.send_signal(signal.SIGTERM)
            while not (await call.read()).load.draining:
                pass
            short = pb.Sequence(id=2, prompt_token_ids=[5], sampling=pb.Sampling(max_tokens=30))
            await call.write(pb.GenerateRequest(starts=[short], aborts=[ENDLESS.id]))
            reasons = []
            while not any(reasons):
                reasons += [update.finish_reason for update in (await call.read()).updates if update.id == short.id]
            assert (len(reasons), reasons[-1]) == (30, pb.FINISH_REASON_LENGTH)
        assert worker.popen.wait(60) == 0
        assert not any(map(alive, family))


def test_heads_that_do_not_divide_stop_start_up_with_one_sentence(tmp_path):
    model = save(tmp_path / "model", num_attention_heads=3, num_key_value_heads=3)
    with start(tmp_path, model, 2, *QUICK_START) as worker:
        eventually(lambda: len(worker.descendants()) == 2)
        family = ranks(worker)
        worker.popen.wait(120)
        assert_ends(worker, family, tmp_path)
        [sentence] = worker.log.splitlines()
        assert "--tensor-parallel-size" in sentence
