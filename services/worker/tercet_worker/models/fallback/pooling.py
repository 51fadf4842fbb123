"""Pooling models with no native implementation: transformers' own modules, attention included.

Those modules need rectangles, so a step's inputs are sorted by length and run in groups that need little padding.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tercet.model.config import ModelConfig
from tercet.model.pooling.spec import PoolingSpec
from tercet_worker.config import PoolingParams
from tercet_worker.kernels.base import Batch, Cache
from tercet_worker.kv_cache.spec import FullAttentionSpec
from tercet_worker.layers import rotary
from tercet_worker.layers.pooler import type_ids
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.base import PoolingModel
from tercet_worker.models.fallback.modules import as_startup_error, find_architecture, load_modules, unsupported_model
from tercet_worker.models.pooling import add_score_head

_MIN_LENGTH_RATIO = 0.8  # of a group's shortest input to its longest
_ENCODER_HALVES = ("t5", "mt5", "umt5")


def _groups(spans: list[range], short_len: int) -> Iterator[list[range]]:
    """transformers chooses rotary factors by a group's longest input, so none reaches across `short_len`."""
    group: list[range] = []
    for span in sorted(spans, key=len, reverse=True):
        if group and (len(span) < _MIN_LENGTH_RATIO * len(group[0]) or len(span) <= short_len < len(group[0])):
            yield group
            group = []
        group.append(span)
    yield group


def _auto_class(spec: PoolingSpec, model_type: str | None) -> str:
    if spec.head == "token":
        return "AutoModelForTokenClassification"
    # A language model's classifier finds the last token by looking for padding, which a text may hold too.
    if spec.head == "sequence" and not spec.causal:
        return "AutoModelForSequenceClassification"
    return "AutoModelForTextEncoding" if model_type in _ENCODER_HALVES else "AutoModel"


class TransformersForPooling(PoolingModel):
    """Where the modules include the head, its logits stand in for hidden states: a sequence's, in each of its rows."""

    recordable = False
    cache_specs = [FullAttentionSpec(1, 16)]  # never used, but the scheduler counts in blocks

    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        super().__init__(model, loader.kernels)
        spec = self.pooler.spec
        auto_class = _auto_class(spec, model.hf_config.get("model_type"))
        self._has_head = auto_class.endswith("Classification")
        with as_startup_error("read the model's configuration"):
            model_class, config = find_architecture(model, auto_class)
        if spec.head == "vocabulary":
            raise unsupported_model(config, "only the native decoders score by tokens' logits")
        if self._has_head and spec.head == "sequence" and spec.modes != ("cls",):
            remedy = "drop --pooler-config's task and pooling type"
            raise unsupported_model(config, "its head does its own pooling", remedy)
        text = config.get_text_config()
        if spec.head == "sequence" and not self._has_head:
            add_score_head(self.pooler, loader, getattr(text, "word_embed_proj_dim", text.hidden_size))
        text.use_cache = False
        with as_startup_error("load the model"):
            self.model = load_modules(model_class, config, loader, None, other_heads=True)
        self._padding = getattr(text, "pad_token_id", None) or 0
        self._short_len = rotary.short_length(model.hf_config)
        self._num_types = getattr(text, "type_vocab_size", 0)
        self._types: Tensor | None = None  # of the step that was prepared last
        with as_startup_error("run the model"), torch.inference_mode():
            end = getattr(text, "eos_token_id", None)  # BART's head reads this token's row
            probe = torch.tensor([0, end if isinstance(end, int) and end < self.vocab_size else 0])
            self.hidden_size = self._run(probe.to(self.kernels.device), [range(2)]).shape[-1]

    def prepare(self, batch: Batch, inputs: Sequence[PoolingParams]) -> Batch:
        self._types = type_ids(inputs, batch, self._num_types, self.kernels)
        return batch

    def forward(self, batch: Batch, cache: list[Cache]) -> Tensor:
        hidden = torch.empty(len(batch.token_ids), self.hidden_size, device=self.kernels.device)
        for group in _groups([range(*bounds) for bounds in pairwise(batch.row_starts.tolist())], self._short_len):
            for span, rows in zip(group, self._run(batch.token_ids, group), strict=True):
                hidden[span.start : span.stop] = rows[: len(span)]
        return hidden

    def _run(self, token_ids: Tensor, group: list[range]) -> Tensor:
        """`[inputs, longest or 1, hidden_size]`"""

        def padded(values: Tensor, padding: int = 0) -> Tensor:
            return pad_sequence([values[span.start : span.stop] for span in group], True, padding)

        inputs = {"input_ids": padded(token_ids, self._padding), "attention_mask": padded(torch.ones_like(token_ids))}
        if self._types is not None:
            inputs["token_type_ids"] = padded(self._types)
        output = self.model(**inputs, return_dict=True)
        rows: Tensor = output.logits if self._has_head else output.last_hidden_state
        return rows[:, None] if rows.dim() == 2 else rows
