"""Between `worker.proto` and the engine's plain messages."""

from array import array

from tercet.model.media_items import MediaRows
from tercet.v1 import worker_pb2 as pb
from tercet_worker.config import PoolingParams
from tercet_worker.engine.messages import Embeds, FinishReason, Request, RequestOutput, SamplingParams, TimestampRules
from tercet_worker.server.staging import Staged
from tercet_worker.structured_output.base import GuideSpec, ThinkingBudget

_FINISH_REASONS = {reason: pb.FinishReason.Value(f"FINISH_REASON_{reason.name}") for reason in FinishReason}


def to_request(sequence: pb.Sequence, request_id: int, staged: Staged | None) -> Request:
    proto = sequence.sampling
    sampling = SamplingParams(
        max_tokens=proto.max_tokens,
        min_tokens=proto.min_tokens,
        temperature=proto.temperature,
        top_k=proto.top_k,
        top_p=proto.top_p if proto.HasField("top_p") else 1.0,
        min_p=proto.min_p,
        presence_penalty=proto.presence_penalty,
        frequency_penalty=proto.frequency_penalty,
        repetition_penalty=proto.repetition_penalty if proto.HasField("repetition_penalty") else 1.0,
        stop_token_ids=frozenset(proto.stop_token_ids),
        logit_bias=dict(proto.logit_bias),
        allowed_token_ids=array("q", proto.allowed_token_ids),
        bad_words=[list(word.token_ids) for word in proto.bad_words],
        banned_sequences=[list(word.token_ids) for word in proto.banned_sequences],
        logprobs=proto.logprobs if proto.HasField("logprobs") else None,
        logprob_token_ids=list(proto.logprob_token_ids),
        prompt_logprobs=proto.prompt_logprobs if proto.HasField("prompt_logprobs") else None,
        banned_first_token_ids=list(proto.banned_first_token_ids),
        timestamps=_timestamp_rules(proto) if proto.HasField("timestamps") else None,
    )
    # Items that the prompt does not show would be copied to the engine for nothing.
    media = staged.used_by(sequence.prompt_token_ids) if isinstance(staged, MediaRows) else None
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
        media=media if media and media.items else None,
        tenant=sequence.share.tenant,
        weight=sequence.share.weight or 1.0,
    )


def _timestamp_rules(proto: pb.Sampling) -> TimestampRules:
    return TimestampRules(*(getattr(proto.timestamps, name) for name in TimestampRules._fields))


def to_pooling_request(call: pb.PoolRequest, item: pb.PoolInput, request_id: int) -> Request:
    return Request(
        id=request_id,
        prompt_token_ids=array("q", item.token_ids),
        sampling=SamplingParams(max_tokens=0),
        priority=call.priority,
        cache_scope=call.cache_scope,
        pooling=PoolingParams(
            call.dimensions,
            call.use_activation if call.HasField("use_activation") else None,
            item.type_ids,
            item.num_unpooled,
        ),
        tenant=call.share.tenant,
        weight=call.share.weight or 1.0,
    )


def to_guide(sequence: pb.Sequence) -> GuideSpec | None:
    guide, proto = sequence.guide, sequence.guide.budget
    budget = ThinkingBudget(proto.max_tokens, proto.opening, proto.closing, proto.closing_token_ids[:])
    if not (guide.grammar or budget.closing_token_ids):
        return None
    return GuideSpec(guide.grammar, guide.eos_token_ids[:], budget if budget.closing_token_ids else None)


def add_update(response: pb.GenerateResponse, output: RequestOutput, sequence_id: int) -> int:
    """Returns the number of logprobs added, which is what makes a message large."""
    added = response.updates.add(id=sequence_id, token_ids=output.token_ids)
    if output.cached_tokens or output.finish_reason or output.queued_s or output.preemptions:
        added.queued_s, added.preemptions = output.queued_s, output.preemptions
        added.cached_tokens, added.error = output.cached_tokens, output.error
        added.finish_reason = (
            _FINISH_REASONS[output.finish_reason] if output.finish_reason else pb.FINISH_REASON_UNSPECIFIED
        )
    count = 0
    if output.logprobs or output.prompt_logprobs:
        for target, positions in ((added.logprobs, output.logprobs), (added.prompt_logprobs, output.prompt_logprobs)):
            for token_ids, logprobs, ranks in positions:
                target.add(token_ids=token_ids, logprobs=logprobs, ranks=ranks)
                count += len(token_ids)
    return count
