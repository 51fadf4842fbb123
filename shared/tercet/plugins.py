"""The interface of IO processor plugins. Unlike the modules beside it, this one is public."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

__all__ = [
    "ENTRY_POINT_GROUP",
    "IOProcessor",
    "ModelInfo",
    "PoolingOutput",
    "PoolingParams",
    "Prompt",
    "TextRenderer",
    "Tokens",
]

ENTRY_POINT_GROUP = "tercet.io_processor_plugins"
"""Each entry point is a function that returns the dotted name of an `IOProcessor` class, or None to opt out."""

_Input = TypeVar("_Input")


@dataclass(frozen=True)
class ModelInfo:
    name: str
    folder: Path  # its configuration files; the weights may be on other machines only
    hf_config: Mapping[str, Any]
    task: str  # embed, classify, token_embed or token_classify
    labels: Sequence[str]
    context_len: int


@dataclass(frozen=True)
class Tokens:
    token_ids: list[int]
    offsets: list[tuple[int, int]] | None  # in characters of the text; None if the tokenizer cannot tell them


class TextRenderer(Protocol):
    @property
    def prefix(self) -> Sequence[int]:
        """The special tokens that the model expects before a text, such as [CLS]."""

    @property
    def suffix(self) -> Sequence[int]:
        """And those after it."""

    def tokenize(self, text: str) -> Tokens:
        """All of the text, with no special tokens. What spells a control token stays text."""


@dataclass(frozen=True)
class Prompt:
    content: str | Sequence[int]  # text gets the model's special tokens, and ids do not
    context: Any = None  # comes back with the output, so that a plugin needs no state of its own for a request


@dataclass(frozen=True)
class PoolingParams:
    task: str = "plugin"  # or the model's own, which is what runs either way
    dimensions: int | None = None
    use_activation: bool | None = None


@dataclass(frozen=True)
class PoolingOutput:
    prompt: Prompt
    token_ids: Sequence[int]  # what the model read, after any truncation or padding
    data: NDArray[np.float32]  # [size], or [tokens, size]; read-only


class IOProcessor(ABC, Generic[_Input]):
    """One instance serves every request, from several threads at once.

    A request may end after any step. Its `request_id` is made by the server, and is unique.
    """

    def __init__(self, model: ModelInfo, renderer: TextRenderer) -> None:
        """An exception stops start-up."""
        self.model, self.renderer = model, renderer

    @abstractmethod
    def parse_data(self, data: Any) -> _Input:
        """A ValueError or TypeError is a 400 with its message, as is a ValueError in pre- or post-processing."""

    @abstractmethod
    def pre_process(self, prompt: _Input, request_id: str) -> Prompt | Sequence[Prompt]:
        """From 1 to 2,048 prompts."""

    def merge_pooling_params(self, params: PoolingParams | None = None) -> PoolingParams:
        """Gets the request's own."""
        return params or PoolingParams()

    @abstractmethod
    def post_process(self, outputs: Sequence[PoolingOutput], request_id: str) -> Any:
        """The reply's `data`: JSON values, dataclasses, numpy arrays or pydantic models."""
