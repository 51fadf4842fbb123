"""Finds the tokens whose probabilities answer a decision's questions."""

import logging
import string
from itertools import takewhile

from tercet.model.vocabulary import Vocabulary
from tercet.replies.reasoning import state_after
from tercet.runtime.errors import RequestError, Unsupported
from tercet.v1 import render_pb2 as pb
from tercet.v1.reply_format_pb2 import ReplyFormat
from tercet_render.formats.base import ChatFormat
from tercet_render.messages import Chat
from tercet_render.tokenizers.base import Tokenizer

_log = logging.getLogger(__name__)
_LABELS = (*string.ascii_uppercase, "yes", "no", *string.digits)
_LIMITS = pb.PromptLimits(context_len=1 << 20)


def find_labels(tokenizer: Tokenizer, chat_format: ChatFormat, vocabulary: Vocabulary) -> pb.Labels | None:
    """None if the model cannot serve decisions, which is no reason not to serve the rest."""
    try:
        return _find(tokenizer, chat_format, vocabulary)
    except Exception as error:
        reason = error.message if isinstance(error, RequestError) else repr(error)
        _log.info("Decisions are off: %s", " ".join(reason.split()))
        return None


def _find(tokenizer: Tokenizer, chat_format: ChatFormat, vocabulary: Vocabulary) -> pb.Labels:
    prompt, other = (_prompt(chat_format, text) for text in ("Say a word", "Pick one."))
    if not _answers_next(prompt, chat_format.reply_format, vocabulary):
        raise Unsupported("The model cannot be made to answer with its first token.")

    marker = max((place for place, token_id in enumerate(prompt) if token_id in vocabulary.added_ids), default=-1)
    tail = prompt[marker + 1 :]
    # The ending starts at the marker, unless that comes before the message, which is not the same in every prompt.
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(prompt[::-1], other[::-1], strict=False))))
    ending = prompt[len(prompt) - min(shared, len(tail) + 1) :]
    if tokenizer.encode(vocabulary.decode(tail)) != tail:
        tail = prompt[max(marker, 0) :]  # SentencePiece adds a space at the start of a text, and none after a marker

    text, token_ids = vocabulary.decode(tail), {}
    for label in _LABELS:
        encoded = tokenizer.encode(text + label)
        if not encoded or encoded[:-1] != tail or encoded[-1] >= len(vocabulary):
            raise Unsupported(f"The label {label!r} is not one token at the start of a reply.")
        token_ids[label] = encoded[-1]
    if len(set(token_ids.values())) < len(token_ids):
        raise Unsupported("Some labels are the same token.")
    return pb.Labels(token_ids=token_ids, prompt_ending=ending)


def _prompt(chat_format: ChatFormat, text: str) -> list[int]:
    chat = Chat([{"role": "user", "content": text}], variables={"enable_thinking": False})
    return chat_format.encode(chat, _LIMITS).token_ids


def _answers_next(prompt: list[int], reply_format: ReplyFormat, vocabulary: Vocabulary) -> bool:
    """A label's probability means nothing at the start of reasoning, or where the answer has yet to be opened."""
    is_opened = vocabulary.decode(prompt).rstrip().endswith(reply_format.content.opening.strip())
    return is_opened and state_after(prompt, reply_format, vocabulary) != pb.REASONING_OPEN
