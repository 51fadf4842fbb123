"""Logprobs in the shapes that the API has for them.

Each position is encoded as soon as it is made. As objects a large reply would take several times the memory, and
collecting and encoding them all at once would hold up every other request.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import orjson

from tercet.model.vocabulary import Vocabulary
from tercet.v1.worker_pb2 import TokenLogprobs
from tercet_gateway.protocol.schema import Json

_FLOOR = -9999.0  # JSON has no infinity


class LogprobWriter:
    def __init__(self, vocabulary: Vocabulary, *, tokens_as_ids: bool) -> None:
        self._vocabulary, self._tokens_as_ids = vocabulary, tokens_as_ids

    def chat(self, positions: Iterable[TokenLogprobs]) -> Json:
        spellings = self._vocabulary.token_bytes

        def entries(position: TokenLogprobs) -> list[Json]:
            found = [
                {"token": self._name(id_), "logprob": logprob, "bytes": list(spellings[id_])}
                for id_, logprob in _entries(position)
            ]
            if self._tokens_as_ids:
                for entry, rank in zip(found, position.ranks, strict=True):
                    entry["rank"] = rank or None  # derender may not be told
            return found

        return _content(map(entries, positions))

    def completion(
        self, positions: Iterable[TokenLogprobs], most: int | None, first_token: int | None = None
    ) -> dict[str, list[Any]]:
        """Without `text_offset`. `first_token` is an echoed prompt's, which has no logprob."""
        tokens: list[str] = [] if first_token is None else [self._name(first_token)]
        token_logprobs: list[float | None] = [None] * len(tokens)
        top_logprobs: list[orjson.Fragment | None] = [None] * len(tokens)
        top_ranks = list(top_logprobs)
        for position in positions:
            (token, logprob), *alternatives = ((self._name(token_id), value) for token_id, value in _entries(position))
            top: dict[str, float] = {}
            for name, value in alternatives[:most]:
                top.setdefault(name, value)  # parts of characters all read alike, and the likeliest is kept
            tokens.append(token)
            token_logprobs.append(logprob)
            top_logprobs.append(_encoded(top | {token: logprob}))
            if self._tokens_as_ids:
                ranks = dict(zip(map(self._name, position.token_ids), position.ranks, strict=True))
                top_ranks.append(_encoded({name: ranks[name] or None for name in (*top, token)}))
        written: Json = {"tokens": tokens, "token_logprobs": token_logprobs, "top_logprobs": top_logprobs}
        return written | ({"top_ranks": top_ranks} if self._tokens_as_ids else {})

    def tokens(self, positions: Iterable[TokenLogprobs]) -> Json:
        return _content(
            [{"token_id": id_, "logprob": logprob, "rank": rank} for (id_, logprob), rank in ranked]
            for ranked in (zip(_entries(position), position.ranks, strict=True) for position in positions)
        )

    def prompt(self, positions: Sequence[TokenLogprobs], most: int) -> list[orjson.Fragment | None]:
        end = None if most == -1 else 1 + most

        def entry(position: TokenLogprobs) -> Json:
            return {
                str(id_): {"logprob": logprob, "rank": rank, "decoded_token": self._vocabulary.token_text(id_)}
                for (id_, logprob), rank in zip(_entries(position), position.ranks[:end], strict=False)
            }

        return [None, *(_encoded(entry(position)) for position in positions)]

    def _name(self, token_id: int) -> str:
        return f"token_id:{token_id}" if self._tokens_as_ids else self._vocabulary.token_text(token_id)


def _content(positions: Iterable[list[Json]]) -> Json:
    return {"content": [_encoded(chosen | {"top_logprobs": alternatives}) for chosen, *alternatives in positions]}


def _encoded(position: dict[str, Any]) -> orjson.Fragment:
    return orjson.Fragment(memoryview(orjson.dumps(position)).tobytes())  # a copy, without orjson's spare kilobytes


def _entries(position: TokenLogprobs) -> Iterable[tuple[int, float]]:
    return zip(position.token_ids, (max(_FLOOR, logprob) for logprob in position.logprobs), strict=True)
