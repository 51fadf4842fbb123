"""A model as one request sees it."""

import hashlib
from dataclasses import dataclass

from tercet.model.vocabulary import Vocabulary
from tercet.v1.model_pb2 import ModelCard, Task
from tercet.v1.render_pb2 import DescribeResponse
from tercet.v1.worker_pb2 import WorkerInfo

Kind = tuple[str, int, int, int, str]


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

    @property
    def served_name(self) -> str:
        """The one that limits and metrics go by."""
        return self.description.model.names[0]

    def fingerprint(self, worker: WorkerInfo) -> str:
        """What a reply says of where it came from: the model's version, and then that worker's numerics."""
        version = _digest(worker.weights_fingerprint, self.render_version, self.adapter)
        return f"fp_{version[:12]}_{worker.numerics_fingerprint[:8]}"

    def matches(self, card: ModelCard) -> bool:
        return self.base_name in card.names and kind(card) == kind(self.description.model)


def kind(card: ModelCard) -> Kind:
    """A render service and a worker go together where this is equal."""
    return (
        card.tokenizer_fingerprint,
        card.vocab_size,
        card.task,
        card.pooling.output_size,
        card.pooling.prompts_fingerprint,
    )


def worker_version(info: WorkerInfo) -> str:
    return _digest(info.weights_fingerprint, kind(info.model))


def render_version(description: DescribeResponse) -> str:
    """Of all that a render service adds to an answer: its prompts, defaults and parsers."""
    own = DescribeResponse()
    own.CopyFrom(description)
    for field in ("names", "root", "context_len"):
        own.model.ClearField(field)
    return _digest(own.SerializeToString(deterministic=True))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def task_name(task: Task.ValueType) -> str:
    return Task.Name(task).removeprefix("TASK_").lower()
