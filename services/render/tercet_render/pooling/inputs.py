"""Makes an input of one text's tokens or a pair's: special tokens, truncation, padding and the limits."""

from collections.abc import Iterable, Sequence

from tercet.runtime.errors import InvalidRequest
from tercet.v1.pooling_pb2 import Fitting
from tercet.v1.worker_pb2 import PoolInput
from tercet_render.pooling.tokenization import Tokenized, truncate
from tercet_render.tokenizers.base import SpecialTokens, Tokenizer

MAX_REQUEST_TOKENS = 1 << 22
"""Padding, and a query that is repeated for each document, make many tokens of a small body."""
_MAX_REPEATED_CHARACTERS = 32 << 20
_OPENAI_VOCAB_SIZE = 100_277  # of cl100k_base, which clients use for every embedding model


def check_total(inputs: Iterable[PoolInput]) -> list[PoolInput]:
    taken, total = [], 0
    for pool_input in inputs:
        if (total := total + len(pool_input.token_ids)) > MAX_REQUEST_TOKENS:
            message = f"The inputs have more than {MAX_REQUEST_TOKENS} tokens in all; send fewer in one request."
            raise InvalidRequest(message, param="input_tokens")
        taken.append(pool_input)
    return taken


def check_repeated(size: int, what: str) -> None:
    """A body's limit does not bound what is repeated for each input."""
    if size > _MAX_REPEATED_CHARACTERS:
        message = f"{what} would make {size} characters in all; the most is {_MAX_REPEATED_CHARACTERS}."
        raise InvalidRequest(message, param="input_text")


class InputBuilder:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, trailing_padding: int | None) -> None:
        self._pad_token_id, self._vocab_size = tokenizer.pad_token_id, vocab_size
        self._trailing_padding = trailing_padding
        self._special_tokens = {count: tokenizer.special_tokens(count) for count in (1, 2)}

    def special_tokens(self, num_texts: int, *, special: bool) -> SpecialTokens:
        tokens = self._special_tokens[num_texts]
        return tokens if special else SpecialTokens([[]] * (num_texts + 1), [b""] * (num_texts + 1), tokens.text_types)

    def fit_ids(self, token_ids: list[int], fitting: Fitting, name: str, *, check: bool) -> PoolInput:
        """Nothing is added to ids, but the special tokens that they came with outlast truncation. With `check`, these
        must show that the ids are the model's own."""
        prefix, suffix = self._special_tokens[1].gaps
        inner = token_ids[len(prefix) : len(token_ids) - len(suffix)]
        wrapped = token_ids == prefix + inner + suffix
        # One low id shows nothing: OpenAI's id for a quotation mark, say, is Llama 2's for the start of a text.
        distinctive = bool(prefix and suffix) or max(prefix + suffix, default=0) >= _OPENAI_VOCAB_SIZE
        if check and not (wrapped and distinctive):
            raise InvalidRequest(
                f"{name} holds token ids, and no special tokens show them to be this model's; another tokenizer's "
                "would give a wrong vector. Send text: in LangChain's OpenAIEmbeddings, set "
                "check_embedding_ctx_length=False. If the ids are this model's own, set add_special_tokens to false.",
                param="input",
            )
        if (largest := max(token_ids, default=0)) >= self._vocab_size:
            message = f"{name} holds {largest}; token ids run from 0 to {self._vocab_size - 1}."
            raise InvalidRequest(message, param="input")
        return self.fit([Tokenized("", inner if wrapped else token_ids, whole=True)], fitting, name, special=wrapped)

    def fit(self, texts: Sequence[Tokenized], fitting: Fitting, name: str, *, special: bool) -> PoolInput:
        """`name` is what messages call the input."""
        tokens, parts = self.special_tokens(len(texts), special=special), [text.token_ids for text in texts]
        if fitting.HasField("keep_tokens"):
            counts = text_budgets(fitting, tokens.size, list(map(len, parts)))
            parts = [truncate(part, count, start=fitting.keep_start) for part, count in zip(parts, counts, strict=True)]
        token_ids, type_ids = tokens.gaps[0][:], tokens.gap_types[0]
        for index, part in enumerate(parts):
            token_ids += part + tokens.gaps[index + 1]
            type_ids += bytes([tokens.text_types[index]]) * len(part) + tokens.gap_types[index + 1]

        if not token_ids:
            raise InvalidRequest(f"{name} gives no tokens; an input needs at least one.")
        if len(token_ids) > fitting.context_len:
            whole = all(text.whole for text in texts)
            raise InvalidRequest(
                f"{name} has {'' if whole else 'at least '}{len(token_ids)} tokens, and the context holds "
                f"{fitting.context_len}. Shorten it, or set truncate_prompt_tokens: in the request, or for all of "
                """this model's requests with --pooler-config '{"truncate_prompt_tokens": -1}'.""",
                param="input_tokens" if whole else "input_text",
            )
        if max(token_ids) >= self._vocab_size:  # some tokenizers have added tokens that the model has no embedding for
            raise InvalidRequest(f"{name} holds token {max(token_ids)}, which the model does not know.")
        while token_ids[-1] == self._trailing_padding and len(token_ids) > 1:
            token_ids, type_ids = token_ids[:-1], type_ids[:-1]
        if fitting.pad:
            if self._pad_token_id is None or self._pad_token_id >= self._vocab_size:
                raise InvalidRequest("padding needs a pad token, and this model has none.", param="padding")
            token_ids += [self._pad_token_id] * (max_input_len(fitting) - len(token_ids))
        return PoolInput(token_ids=token_ids, type_ids=type_ids.ljust(len(token_ids), b"\0") if any(type_ids) else b"")


def max_input_len(fitting: Fitting) -> int:
    return fitting.keep_tokens or fitting.context_len


def text_budgets(fitting: Fitting, fixed: int, lengths: Sequence[int]) -> list[int]:
    """How many tokens truncation leaves to each of one or two texts, beside `fixed` tokens that have to stay.
    The longer gives way first, as in transformers."""
    if (left := fitting.keep_tokens - fixed) < len(lengths):
        raise InvalidRequest(
            f"truncate_prompt_tokens keeps {fitting.keep_tokens} tokens, which leaves no room for text beside the "
            f"{fixed} that the model's format adds.",
            param="truncate_prompt_tokens",
        )
    if len(lengths) == 1:
        return [left]
    shorter = min(*lengths, left // 2)
    return [shorter, left - shorter] if lengths[0] <= lengths[1] else [left - shorter, shorter]
