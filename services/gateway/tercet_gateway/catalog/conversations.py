"""Recognizes a conversation from one turn to the next, though clients send no id and edit its history.

A turn leaves three keys, and the next one looks them up in this order: the history with the reply; the last question
with the reply, for a client that drops or rewrites old turns; and the history alone, for one that edits the reply or
cuts it short. System messages, reasoning and a reply's white space are left out, since they seldom come back as they
were. A session's id comes before all three.
"""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

import orjson

from tercet.replies.reply import ParsedDelta
from tercet_gateway.protocol.messages import MEDIA_KINDS, Message, text_of
from tercet_gateway.protocol.request import Conversation

KEYS_PER_TURN = 4
_KEY_BYTES = 12


def digest(*parts: bytes) -> bytes:
    state = hashlib.blake2b(digest_size=_KEY_BYTES)
    for part in parts:
        state.update(len(part).to_bytes(8))
        state.update(part)
    return state.digest()


@dataclass
class Reply:
    texts: list[str] = field(default_factory=list)
    calls: list[str] = field(default_factory=list)  # their names

    @classmethod
    def of(cls, messages: Sequence[Message]) -> "Reply":
        calls = (call["function"]["name"] for message in messages for call in message.get("tool_calls") or ())
        return cls(list(map(text_of, messages)), list(calls))

    def add(self, delta: ParsedDelta) -> None:
        self.texts.append(delta.content)
        self.calls += (call.name for call in delta.calls if call.name is not None)

    def digest(self) -> bytes:
        return digest("".join("".join(self.texts).split()).encode(), orjson.dumps(self.calls))


@dataclass(frozen=True)
class Turn:
    """`scope` keeps apart the conversations of different callers and models."""

    scope: bytes
    opening: bytes  # what the conversation began with. It is the same in every turn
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
        first = cls.alone(scope, session, map(_content, itertools.takewhile(lambda one: not _is_reply(one), messages)))
        spoken = (message for message in messages if message["role"] not in ("system", "developer"))
        history, question, begun, earlier_keys = scope, b"", list[Message](), list[bytes]()
        for is_reply, group in itertools.groupby(spoken, _is_reply):
            if is_reply:
                begun = list(group)
                continue
            if begun:
                earlier_keys = [*_reply_keys(scope, history, question, reply := Reply.of(begun).digest()), history]
                history, begun = digest(history, reply), []
            history = digest(history, question := digest(*map(_content, group)))
        return cls(scope, first.opening, first.session, history, question, begun, earlier_keys)

    @property
    def lookup_keys(self) -> list[bytes]:
        return list(filter(None, [self.session, *self.earlier_keys]))

    @property
    def start_keys(self) -> list[bytes]:
        return list(filter(None, [self.session, self.history]))

    def end_keys(self, reply: Reply) -> list[bytes]:
        return _reply_keys(self.scope, self.history, self.question, reply.digest())


def _reply_keys(scope: bytes, history: bytes, question: bytes, reply: bytes) -> list[bytes]:
    return [digest(history, reply), digest(scope, question, reply)]


def _is_reply(message: Message) -> bool:
    return message["role"] == "assistant"


def _content(message: Message) -> bytes:
    parts = content if isinstance(content := message.get("content"), list) else []
    urls = [dict(part)[kind] for part in parts if (kind := part["type"]) in MEDIA_KINDS]
    return text_of(message).strip().encode() + (orjson.dumps(urls) if urls else b"")
