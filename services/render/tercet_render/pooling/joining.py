"""Makes one text of a query and a document: by the template of --chat-template, or else end to end."""

from collections.abc import Callable, Sequence

import orjson

from tercet.v1.pooling_pb2 import Fitting
from tercet.v1.worker_pb2 import PoolInput
from tercet_render.pooling.fitting import Fitter, longest, room, shares
from tercet_render.pooling.texts import Read, Texts


class Joiner:
    """For one request."""

    def __init__(self, texts: Texts, fitter: Fitter, fitting: Fitting, render: Callable[[bytes], Read] | None) -> None:
        """`render` applies the template to messages, given as JSON."""
        self._texts, self._fitter, self._fitting, self._render = texts, fitter, fitting, render

    def fit(self, pair: Sequence[Read], name: str) -> PoolInput:
        """Truncation shortens the two texts, so that the template's ending, where the score is read, stays."""
        fitting = self._fitting
        joined, special = self._join(pair)
        frame_size = self._fitter.frame(1, special=special).size
        overflow = len(joined.token_ids) + frame_size - fitting.keep_tokens
        if fitting.HasField("keep_tokens") and overflow > 0:
            bare, _ = self._join([Read("", [], whole=True)] * 2)
            fixed, lengths = frame_size + len(bare.token_ids), [len(read.token_ids) for read in pair]
            while overflow > 0:  # again if the texts make more tokens in their place than they did alone
                counts = shares(lengths, room(fitting, fixed, 2))
                cut = [self._texts.cut(*share, start=fitting.keep_start) for share in zip(pair, counts, strict=True)]
                joined, _ = self._join(cut)
                overflow = len(joined.token_ids) + frame_size - fitting.keep_tokens
                fixed += min(overflow, max(1, sum(counts) // 2))
        whole = joined.whole and all(read.whole for read in pair)
        return self._fitter.fit([joined._replace(whole=whole)], fitting, name, special=special)

    def _join(self, pair: Sequence[Read]) -> tuple[Read, bool]:
        """The pair as one text, and whether that needs special tokens."""
        query, document = (read.text for read in pair)
        if self._render is None:
            [read] = self._texts.read([query + document], longest(self._fitting), start=True, raw=False)
            return read, self._fitting.add_special_tokens
        messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
        read, prefix = self._render(orjson.dumps(messages)), self._texts.prefix
        has_its_own = bool(prefix) and tuple(read.token_ids[: len(prefix)]) == prefix
        return read, self._fitting.add_special_tokens and not has_its_own
