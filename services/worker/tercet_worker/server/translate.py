"""Between `worker.proto` and the engine's plain messages."""

from array import array

from tercet.v1 import worker_pb2 as pb
from tercet_worker.config import PoolingParams
from tercet_worker.engine.messages import Embeds, FinishReason, Images, Request, RequestOutput, SamplingParams
from tercet_worker.executor.ipc import Budget, GuideSpec

_FINISH_REASONS = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    FinishReason.STOP: pb.FINISH_REASON_STOP,
    FinishReason.LENGTH: pb.FINISH_REASON_LENGTH,
    FinishReason.ERROR: pb.FINISH_REASON_ERROR,
    FinishReason.IMPASSE: pb.FINISH_REASON_IMPASSE,
}


def to_request(sequence: pb.Sequence, request_id: int, staged: Embeds | Images | None) -> Request:
    given = sequence.sampling
    sampling = SamplingParams(
        max_tokens=given.max_tokens,
        min_tokens=given.min_tokens,
        temperature=given.temperature,
        top_k=given.top_k,
        top_p=given.top_p if given.HasField("top_p") else 1.0,
        min_p=given.min_p,
        presence_penalty=given.presence_penalty,
        frequency_penalty=given.frequency_penalty,
        repetition_penalty=given.repetition_penalty if given.HasField("repetition_penalty") else 1.0,
        stop_token_ids=frozenset(given.stop_token_ids),
        logit_bias=dict(given.logit_bias),
        allowed_token_ids=array("q", given.allowed_token_ids),
        bad_words=[list(word.token_ids) for word in given.bad_words],
        banned_sequences=[list(word.token_ids) for word in given.banned_sequences],
        logprobs=given.logprobs if given.HasField("logprobs") else None,
        logprob_token_ids=list(given.logprob_token_ids),
        prompt_logprobs=given.prompt_logprobs if given.HasField("prompt_logprobs") else None,
    )
    return Request(
        id=request_id,
        prompt_token_ids=array("q", sequence.prompt_token_ids),
        sampling=sampling,
        output_token_ids=array("q", sequence.output_token_ids),
        seed=sequence.seed,
        choice_index=sequence.choice_index,
        priority=sequence.priority,
        cache_scope=sequence.cache_scope,
        embeds=staged if isinstance(staged, Embeds) else None,
        images=_own_tiles(staged, sequence) if isinstance(staged, Images) else None,
        tenant=sequence.share.tenant,
        weight=sequence.share.weight or 1.0,
    )


def _own_tiles(images: Images, sequence: pb.Sequence) -> Images | None:
    """The others would be copied to the engine for nothing. Without one that it names, the engine refuses it."""
    numbers = {images.locate(token_id)[0] for token_id in sequence.prompt_token_ids if token_id < 0}
    if not numbers or not numbers <= images.tiles.keys():
        return None
    return images._replace(tiles={number: images.tiles[number] for number in numbers})


def to_pooling_request(call: pb.PoolRequest, given: pb.PoolInput, request_id: int) -> Request:
    return Request(
        id=request_id,
        prompt_token_ids=array("q", given.token_ids),
        sampling=SamplingParams(max_tokens=0),
        priority=call.priority,
        cache_scope=call.cache_scope,
        pooling=PoolingParams(
            call.dimensions,
            call.use_activation if call.HasField("use_activation") else None,
            given.type_ids,
            given.num_unpooled,
        ),
        tenant=call.share.tenant,
        weight=call.share.weight or 1.0,
    )


def to_guide(sequence: pb.Sequence) -> GuideSpec | None:
    guide, given = sequence.guide, sequence.guide.budget
    budget = Budget(given.max_tokens, given.opening, given.closing, given.closing_token_ids[:])
    if not (guide.grammar or budget.closing_token_ids):
        return None
    return GuideSpec(guide.grammar, guide.eos_token_ids[:], budget if budget.closing_token_ids else None)


def add_update(response: pb.GenerateResponse, update: RequestOutput, sequence_id: int) -> int:
    """Returns the number of logprobs added, which is what makes a message large."""
    added = response.updates.add(id=sequence_id, token_ids=update.token_ids)
    if update.cached_tokens or update.finish_reason or update.queued_s or update.preemptions:
        added.queued_s, added.preemptions = update.queued_s, update.preemptions
        added.cached_tokens, added.error = update.cached_tokens, update.error
        added.finish_reason = _FINISH_REASONS[update.finish_reason]
    count = 0
    if update.logprobs or update.prompt_logprobs:
        for target, positions in ((added.logprobs, update.logprobs), (added.prompt_logprobs, update.prompt_logprobs)):
            for token_ids, logprobs, ranks in positions:
                target.add(token_ids=token_ids, logprobs=logprobs, ranks=ranks)
                count += len(token_ids)
    return count
