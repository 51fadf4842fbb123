"""A model as one request sees it."""

import functools
import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from tercet.model.vocabulary import Vocabulary
from tercet.v1.model_pb2 import TASK_TOKEN_CLASSIFY, TASK_TOKEN_EMBED, ModelCard, Task
from tercet.v1.render_pb2 import DescribeResponse
from tercet.v1.worker_pb2 import WorkerInfo

PairingKey = tuple[str, int, int, int, str]


class ModelKey(NamedTuple):
    """Which workers can serve a request."""

    name: str
    pairing_key: PairingKey
    context_len: int
    adapter: str = ""
    weights: str = ""  # a fingerprint, once the reply has begun


@dataclass(frozen=True)
class Model:
    """Whatever serves the request must have the same tokenizer and task."""

    name: str  # the one that replies carry
    base_name: str  # as the request gave it, or the one that its adapter belongs to
    context_len: int
    description: DescribeResponse
    vocabulary: Vocabulary
    render_version: str = ""
    adapter: str = ""  # a digest
    text_only: bool = False  # that adapter is

    @property
    def served_name(self) -> str:
        """The one that limits and metrics go by."""
        return self.description.model.names[0]

    @property
    def reasons(self) -> bool:
        return self.description.reply_format.HasField("reasoning")

    @property
    def has_markup(self) -> bool:
        """Whether its replies need parsing, even where a request does not say how."""
        return self.reasons or not self.description.reply_format.built_in

    @property
    def key(self) -> ModelKey:
        return ModelKey(self.base_name, pairing_key(self.description.model), self.context_len, self.adapter)

    def fingerprint(self, worker: WorkerInfo, prefill_numerics: str = "") -> str:
        """What a reply says of where it came from: the model's version, and then the numerics of its worker or pair."""
        if prefill_numerics not in ("", numerics := worker.numerics_fingerprint):
            numerics = _digest(prefill_numerics, numerics)
        return f"fp_{self.version(worker)}_{numerics[:8]}"

    def version(self, worker: WorkerInfo) -> str:
        return _digest(worker.weights_fingerprint, self.render_version, self.adapter)[:12]

    def output_shape(self, num_tokens: int, dimensions: int) -> list[int]:
        """Of what a pooling model makes of one input: one vector, or one for each token."""
        card = self.description.model
        size = dimensions or card.pooling.output_size
        return [num_tokens, size] if card.task in (TASK_TOKEN_EMBED, TASK_TOKEN_CLASSIFY) else [size]

    def matches(self, card: ModelCard) -> bool:
        return self.base_name in card.names and pairing_key(card) == pairing_key(self.description.model)


def pairing_key(card: ModelCard) -> PairingKey:
    """A render service and a worker go together where this is equal."""
    return (
        card.tokenizer_fingerprint,
        card.vocab_size,
        card.task,
        card.pooling.output_size,
        card.pooling.prompts_fingerprint,
    )


class WorkerSource(NamedTuple):
    """What a worker has loaded, as operators see it."""

    checkpoint: str
    revision: str
    fingerprint: str  # workers that have the same are one version

    @classmethod
    def of(cls, info: WorkerInfo) -> "WorkerSource":
        return cls(info.model.root, info.revision, worker_version(info)[:12])


def worker_version(info: WorkerInfo) -> str:
    return _digest(info.weights_fingerprint, pairing_key(info.model))


def render_version(description: DescribeResponse) -> str:
    """Of all that a render service adds to an answer: its prompts, defaults and format."""
    own = DescribeResponse()
    own.CopyFrom(description)
    for field in ("names", "root", "context_len"):
        own.model.ClearField(field)
    return _digest(own.SerializeToString(deterministic=True))


@functools.lru_cache(maxsize=256)  # each request asks for its fingerprint
def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def task_name(task: Task.ValueType) -> str:
    return Task.Name(task).removeprefix("TASK_").lower()
