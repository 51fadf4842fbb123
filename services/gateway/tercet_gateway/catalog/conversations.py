"""Recognizes a conversation from one turn to the next, though clients send no id and edit its history.

A turn leaves these keys, and the next one looks them up in this order:

- A session's id.
- The whole history, with the reply.
- The last question with the reply, for a client that drops old turns or changes its system prompt.
- A long reply alone, for one that keeps a question without the context that it was sent with.
- The history alone, for one that edits the reply or cuts it short.

Reasoning and a reply's white space are left out, since they seldom come back as they were.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

import orjson

from tercet.replies.reply import CallDelta, ParsedDelta
from tercet_gateway.protocol.messages import MEDIA_KINDS, Message, text_of
from tercet_gateway.protocol.request import Conversation

KEYS_PER_TURN = 5
_KEY_BYTES = 12
_LONG_REPLY_BYTES = 64  # a shorter one may well be another conversation's too


def digest(*parts: bytes) -> bytes:
    state = hashlib.blake2b(digest_size=_KEY_BYTES)
    for part in parts:
        state.update(len(part).to_bytes(8))
        state.update(part)
    return state.digest()


@dataclass
class Reply:
    """Its earlier part is as a client sends it, and the rest as it is generated."""

    messages: Sequence[Message] = ()
    texts: list[str] = field(default_factory=list)
    calls: list[CallDelta] = field(default_factory=list)

    def add(self, delta: ParsedDelta) -> None:
        self.texts.append(delta.content)
        self.calls += delta.calls

    def normalized(self) -> bytes:
        sent = (call["function"] for message in self.messages for call in message.get("tool_calls") or ())
        calls = [*((one["name"], one.get("arguments")) for one in sent), *ParsedDelta(calls=self.calls).whole().calls]
        pieces = [*map(text_of, self.messages), *self.texts, *(name + _sorted_json(given) for name, given in calls)]
        return "".join("".join(pieces).split()).encode()


@dataclass(frozen=True)
class Turn:
    """`scope` keeps apart the conversations of different callers and models."""

    scope: bytes
    opening: bytes  # what the conversation began with, up to its first answer. It is the same in every turn
    session: bytes = b""
    history: bytes = b""  # up to this turn's question, with it. Empty for a request that is no conversation
    question: bytes = b""
    begun: Sequence[Message] = ()  # of the reply, by the caller
    earlier_keys: Sequence[bytes] = ()  # that the turn before has left

    @classmethod
    def alone(cls, scope: bytes, session: str, content: Iterable[bytes]) -> "Turn":
        own = digest(scope, session.encode()) if session else b""
        return cls(scope, own or digest(scope, *content), own)

    @classmethod
    def of(cls, scope: bytes, session: str, conversation: Conversation) -> "Turn":
        messages = cast(list[Message], conversation.messages)
        asked = next((at for at, message in enumerate(messages) if message["role"] == "user"), 0)
        answered = next((at for at in range(asked, len(messages)) if _is_reply(messages[at])), len(messages))
        opening = list(map(_content, messages[:answered]))
        later = (message for message in messages[answered:] if not _is_instruction(message))
        spoken = (own for message, own in zip(messages, opening, strict=False) if not _is_instruction(message))
        history, question = digest(scope, *opening), digest(*spoken)
        last: tuple[bytes, bytes, bytes] | None = None  # the history, question and reply of the turn before
        begun = list[Message]()
        for is_reply, group in itertools.groupby(later, _is_reply):
            if is_reply:
                begun = list(group)
            else:
                last, begun = (history, question, Reply(begun).normalized()), []
                history = digest(history, last[2], question := digest(*map(_content, group)))
        first, earlier_keys = cls.alone(scope, session, opening), [*_reply_keys(scope, *last), last[0]] if last else []
        return cls(scope, first.opening, first.session, history, question, begun, earlier_keys)

    @property
    def lookup_keys(self) -> list[bytes]:
        return list(filter(None, [self.session, *self.earlier_keys]))

    @property
    def start_keys(self) -> list[bytes]:
        return list(filter(None, [self.session, self.history]))

    def end_keys(self, reply: Reply) -> list[bytes]:
        return _reply_keys(self.scope, self.history, self.question, reply.normalized())


def _reply_keys(scope: bytes, history: bytes, question: bytes, reply: bytes) -> list[bytes]:
    alone = [digest(scope, reply)] if len(reply) >= _LONG_REPLY_BYTES else []
    return [digest(history, reply), digest(scope, question, reply), *alone]


def _sorted_json(arguments: object) -> str:
    with contextlib.suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
        value = orjson.loads(arguments) if isinstance(arguments, str) else arguments
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()
    return str(arguments)


def _is_instruction(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _is_reply(message: Message) -> bool:
    return message["role"] == "assistant"


def _content(message: Message) -> bytes:
    parts = content if isinstance(content := message.get("content"), list) else []
    urls = [dict(part)[kind] for part in parts if (kind := part["type"]) in MEDIA_KINDS]
    return text_of(message).strip().encode() + (orjson.dumps(urls) if urls else b"")
