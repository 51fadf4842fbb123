"""Talks to a running worker as a gateway does."""

import asyncio
import contextlib
from collections import defaultdict

import grpc
from llguidance import LLMatcher

from tercet.v1 import worker_pb2 as pb
from tercet.v1.guide_pb2 import Guide
from tercet.v1.worker_pb2_grpc import WorkerStub

ENDLESS = pb.Sequence(id=1, prompt_token_ids=[7, 8], sampling=pb.Sampling(max_tokens=8000))


def ranks(worker):
    """In order: rank 0 is started first."""
    return sorted(worker.descendants(), key=lambda process: (process.create_time(), process.pid))


@contextlib.asynccontextmanager
async def connect(worker):
    async with grpc.aio.insecure_channel(worker.ready().address) as channel:
        call = WorkerStub(channel).Generate()
        await call.read()
        yield call


async def begin(call, sequence):
    await call.write(pb.GenerateRequest(starts=[sequence]))
    while not (await call.read()).updates:
        pass


def mixed_sequences():
    def sequence(number, length, guide=None, **sampling):
        prompt = [3 + (number + 7 * place) % 290 for place in range(length)]
        sampling = pb.Sampling(**{"max_tokens": 24, "logprobs": 0} | sampling)
        return pb.Sequence(id=number, prompt_token_ids=prompt, sampling=sampling, seed=number, guide=guide)

    def regex(pattern):
        return Guide(grammar=LLMatcher.grammar_from_regex(pattern), eos_token_ids=[2])

    return [
        sequence(1, 5),
        sequence(2, 70, temperature=1, frequency_penalty=0.5),
        sequence(3, 9, regex("([a-z]{3} [0-9] ){40}"), temperature=0.8),
        sequence(4, 100, prompt_logprobs=0),
        sequence(5, 3, Guide(grammar="no grammar", eos_token_ids=[2])),
        sequence(6, 1, regex("[A-Z]{90}")),
        sequence(7, 4, top_p=7),
    ]


async def answers(worker, *more):
    """Each sequence's tokens and ending, and all logprobs. Others come and go meanwhile."""
    tokens, logprobs, endings = defaultdict(list), defaultdict(list), {}
    sequences = [*mixed_sequences(), *more]
    async with connect(worker) as call, asyncio.timeout(60):
        async with connect(worker) as leaving:
            await begin(leaving, ENDLESS)
            await call.write(pb.GenerateRequest(starts=sequences[:4]))
            abandoned = pb.Sequence(id=2, prompt_token_ids=[5], sampling=ENDLESS.sampling, guide=sequences[2].guide)
            await leaving.write(pb.GenerateRequest(starts=[abandoned], aborts=[2]))
        await call.write(pb.GenerateRequest(starts=sequences[4:]))
        while True:
            response = await call.read()
            for update in response.updates:
                tokens[update.id] += update.token_ids
                logprobs[update.id] += [place.logprobs[0] for place in (*update.prompt_logprobs, *update.logprobs)]
                if update.finish_reason:
                    endings[update.id] = update.finish_reason, update.error
            if len(endings) == len(sequences) and not response.load.num_running:
                return tokens, endings, [value for number in sorted(logprobs) for value in logprobs[number]]


async def greeting(worker):
    async with grpc.aio.insecure_channel(worker.ready().address) as channel:
        return await WorkerStub(channel).Generate().read()
