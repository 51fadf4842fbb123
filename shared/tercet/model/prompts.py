"""Fitting a prompt into the context. Render does it for text, and the gateway for prompts that arrive as ids."""

import contextlib
from collections.abc import Iterator, Sequence

from tercet.model.media_items import MediaRows
from tercet.runtime.errors import InvalidRequest, PromptTooLong
from tercet.v1.media_pb2 import MediaItem
from tercet.v1.render_pb2 import Prompt, PromptLimits


@contextlib.contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """A refusal of one input among several says which it is."""
    try:
        yield
    except InvalidRequest as error:
        error.message = f"{name}: {error.message}" if name else error.message
        raise


def prefix_errors_with_index(field: str, index: int, count: int) -> contextlib.AbstractContextManager[None]:
    return prefix_errors(f"{field}[{index}]" if count > 1 else "")


def fit(token_ids: list[int], limits: PromptLimits, field: str) -> Prompt:
    """Truncate if asked to, then refuse a prompt that is empty or leaves no room. `field` is where it came from."""
    truncated = limits.HasField("keep_tokens") and len(token_ids) > limits.keep_tokens
    if truncated:
        token_ids = token_ids[: limits.keep_tokens] if limits.keep_start else token_ids[-limits.keep_tokens :]
    if limits.only_tokenizing:
        if len(token_ids) > limits.context_len:
            message = f"{field} has {len(token_ids)} tokens; the most is {limits.context_len} (--max-tokenize-tokens)."
            raise InvalidRequest(message, param="input_tokens")
    elif not token_ids:
        raise InvalidRequest(f"{field} gives no tokens; a prompt needs at least one.", param=field)
    elif len(token_ids) >= limits.context_len:
        param = "input_tokens" if len(token_ids) > limits.context_len else None
        # Claude Code reads from these words how much it has to drop.
        size = f"{field} gives {len(token_ids)} tokens > {limits.context_len - 1} maximum"
        raise PromptTooLong.of(limits.context_len, size, param=param)
    return Prompt(token_ids=token_ids, truncated=truncated)


def public_token_ids(token_ids: Sequence[int], items: Sequence[MediaItem]) -> list[int]:
    """As the model's own processor would give them, with a token for every row of a media item."""
    rows = MediaRows.of(items)
    return [rows.locate(token_id)[0].token_id if token_id < 0 else token_id for token_id in token_ids]
