"""The limits on a reply's size, which bound the memory and the time that writing it takes."""

from collections.abc import Sequence

import orjson

from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import Prompt
from tercet.v1.worker_pb2 import Sampling
from tercet_gateway.protocol.request import Conversation, GenerationRequest

_MAX_LOGPROBS, _MAX_TOKENS, MAX_REPEATED = 1 << 20, 1 << 23, 1 << 22
_LEAST_DEFAULT_TOKENS = 512


def check_prompts(request: GenerationRequest, prompts: Sequence[Prompt], sampling: Sampling) -> None:
    """What a reply says of its prompts takes no time to generate, and `n` multiplies it."""
    params, prompt_tokens = request.params, sum(len(prompt.token_ids) for prompt in prompts)
    if request.prompt_logprobs:
        copies = params.n if request.scores_every_sample else 1
        if (count := prompt_tokens * copies * (sampling.prompt_logprobs + 1)) > _MAX_LOGPROBS:
            field = request.prompt_logprobs.field
            message = f"{field} asks for {count} logprobs of prompt tokens; the most is {_MAX_LOGPROBS}."
            raise InvalidRequest(message, param=field)
    if params.n > 1 and (params.echo or params.return_token_ids):
        sources = (p for p in request.prompts if not isinstance(p, Prompt))
        prompt_chars = sum(len(orjson.dumps(p.messages[-1]) if isinstance(p, Conversation) else p) for p in sources)
        for field, size in (("echo", prompt_chars), ("return_token_ids", prompt_tokens)):
            if getattr(params, field) and (repeated := (params.n - 1) * size) > MAX_REPEATED:
                raise InvalidRequest(f"{field} would repeat {repeated} characters or ids; the most is {MAX_REPEATED}.")


def max_tokens(request: GenerationRequest, sampling: Sampling, num_choices: int, reply_tokens: int) -> int:
    """For each choice. A limit that the caller gave is kept or refused, and a default is lowered to what fits."""
    if request.params.stream and not request.stepwise:  # the closing events of blocks repeat all that came before
        return sampling.max_tokens
    width = (len(sampling.logprob_token_ids) or sampling.logprobs) + 1
    most = _MAX_LOGPROBS // width if request.logprobs else _MAX_TOKENS
    if reply_tokens <= most:
        return sampling.max_tokens
    fitting = most // num_choices
    if request.max_tokens is None and fitting >= max(_LEAST_DEFAULT_TOKENS, sampling.min_tokens):
        return fitting
    field = request.max_tokens.field if request.max_tokens else "max_tokens"
    size = f"{reply_tokens * width} logprobs" if request.logprobs else f"{reply_tokens} tokens"
    raise InvalidRequest(
        f"The reply could hold {size}; the most is {_MAX_LOGPROBS if request.logprobs else _MAX_TOKENS}. "
        f"Set {field} to {fitting} or less{'' if request.stepwise else ', or stream the reply'}.",
        param=field,
    )
