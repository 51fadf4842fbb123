"""How `Pool` calls share the engine's steps, counted on the real scheduler."""

import asyncio

import pytest

from tercet.runtime.errors import RequestError
from tercet.v1 import worker_pb2 as pb
from tercet_worker.engine.scheduler import Scheduler, SchedulerConfig
from tercet_worker.engine.sequence import ChunkResult
from tercet_worker.server.pooling import PoolingHandler
from tercet_worker.server.request_tracker import RequestTracker

STEP_TOKENS, FAULTY_TOKEN = 512, 13


class SteppedEngine:
    """It takes a step when told to. An input's output is its first token."""

    def __init__(self):
        self.scheduler = Scheduler(SchedulerConfig(64, 256, 16, 64, STEP_TOKENS, False, False))
        self.tracker = RequestTracker(self)
        self.calls = PoolingHandler(self.tracker, STEP_TOKENS)

    def send(self, message):
        for start in message.new_requests:
            self.scheduler.add(start.request)
        for request_id in message.aborts:
            self.scheduler.abort(request_id)

    def call(self, first_tokens):
        inputs = [pb.PoolInput(token_ids=[token] * 16) for token in first_tokens]
        return asyncio.create_task(self.calls.run(pb.PoolRequest(inputs=inputs)))

    async def step(self):
        await asyncio.sleep(0)
        chunks = self.scheduler.schedule()
        firsts = [chunk.sequence.token_ids[0] for chunk in chunks]
        results = [ChunkResult(error="bad" * (token == FAULTY_TOKEN), pooled=bytes([token])) for token in firsts]
        self.tracker.route(self.scheduler.update_from_output(chunks, results))

    async def steps_until(self, *calls):
        count = 0
        while not all(call.done() for call in calls):
            await self.step()
            count += 1
        return count


@pytest.mark.parametrize("num_large", [1, 4, 40])
async def test_a_query_waits_a_few_steps_however_many_large_calls_its_tenant_has(num_large):
    engine, tokens = SteppedEngine(), range(20, 256)
    large = [engine.call([*tokens] * 2) for _ in range(num_large)]
    before = 3 + num_large // 3
    for _ in range(before):
        await engine.step()
    waited = await engine.steps_until(query := engine.call([7]))
    assert waited <= 8
    assert (query.result().outputs, query.result().queued_s > 0) == ([b"\7"], True)

    after = await engine.steps_until(*large)
    assert all(b"".join(call.result().outputs) == bytes(tokens) * 2 for call in large)
    assert before + waited + after <= num_large * 2 * len(tokens) * 16 / STEP_TOKENS + 3  # the steps were full
    assert (engine.calls.num_pending, engine.scheduler.idle) == (0, True)


async def test_a_failure_names_its_input_and_ends_the_rest():
    engine = SteppedEngine()
    await engine.steps_until(call := engine.call([1] * 300 + [FAULTY_TOKEN] + [1] * 300))
    with pytest.raises(RequestError, match="input 300: bad"):
        call.result()
    assert (engine.calls.num_pending, engine.scheduler.idle) == (0, True)
