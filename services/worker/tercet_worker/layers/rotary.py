"""Rotary position embeddings: the tables of angles that attention turns queries and keys by."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tercet.runtime.errors import StartupError

FULL, SLIDING = "full_attention", "sliding_attention"
"""Types of layer, by transformers' names."""
_ROWS_AT_ONCE = 1024  # a long context's whole table would take gigabytes in float64
Rope = Mapping[str, Any]
"""One kind of layer's rotary settings, under transformers 5's names."""


def read_rope(config: Mapping[str, Any], layer_type: str = FULL) -> Rope:
    """From either spelling, or from a mix: `--hf-overrides` can put `rope_scaling` beside `rope_parameters`."""
    stated, scaling = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    if stated.keys() & {FULL, SLIDING}:
        stated = stated.get(layer_type) or {}
    theta = config.get("rope_theta", 10000.0)
    if layer_type == SLIDING and "rope_local_base_freq" in config:
        theta, scaling = config["rope_local_base_freq"], {}
    trained = config.get("max_position_embeddings")
    rope = {
        "rope_type": "default",
        "rope_theta": theta,
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1.0,
        "original_max_position_embeddings": trained,
    }
    for settings in (stated, scaling):
        settings = {"rope_type": settings.get("type")} | settings
        rope |= {key: value for key, value in settings.items() if value is not None}
    if original := config.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original
    if rope["rope_type"] in ("su", "yarn") and "long_factor" in rope:  # the names in Phi-3's first releases
        rope["rope_type"] = "longrope"
    if rope["rope_type"] in ("yarn", "longrope") and "factor" not in rope:
        rope["factor"] = config["max_position_embeddings"] / rope["original_max_position_embeddings"]
    return rope


def _unscaled(rope: Rope, frequencies: Tensor, positions: int) -> tuple[Tensor, float]:
    return frequencies, 1.0


def _linear(rope: Rope, frequencies: Tensor, positions: int) -> tuple[Tensor, float]:
    return frequencies / rope["factor"], 1.0


def _proportional(rope: Rope, frequencies: Tensor, positions: int) -> tuple[Tensor, float]:
    """The waves are those of a whole head, and the slowest stand still."""
    turning = torch.arange(len(frequencies)) < int(rope["partial_rotary_factor"] * len(frequencies))
    return frequencies * turning / rope.get("factor", 1.0), 1.0


def _llama3(rope: Rope, frequencies: Tensor, positions: int) -> tuple[Tensor, float]:
    """Waves that turn often within the original context stay, slow ones are stretched, and the rest are blended."""
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
    return kept * frequencies + (1 - kept) * frequencies / rope["factor"], 1.0


def _yarn(rope: Rope, frequencies: Tensor, positions: int) -> tuple[Tensor, float]:
    """As llama3, but the blend is linear in a wave's index."""
    count, factor = len(frequencies), rope["factor"]

    def index_of(turns: float) -> float:
        return count * math.log(rope["original_max_position_embeddings"] / (2 * math.pi * turns), rope["rope_theta"])

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = index_of(rope.get("beta_fast") or 32), index_of(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    kept = 1 - ((torch.arange(count) - first) / (last - first or 0.001)).clamp(0, 1)
    above, below = rope.get("mscale"), rope.get("mscale_all_dim")
    amplitude = gain(above) / gain(below) if above and below else gain(1)
    return kept * frequencies + (1 - kept) * frequencies / factor, rope.get("attention_factor", amplitude)


def _longrope(rope: Rope, frequencies: Tensor, positions: int) -> tuple[Tensor, float]:
    """A sequence longer than the original context has the long factors at all its positions, the first ones too."""
    original = rope["original_max_position_embeddings"]
    stretches = torch.tensor(rope["long_factor" if positions > original else "short_factor"])
    amplitude = math.sqrt(1 + math.log(max(rope["factor"], 1), original))
    return frequencies / stretches, rope.get("attention_factor", amplitude)


SCALINGS: dict[str, Callable[[Rope, Tensor, int], tuple[Tensor, float]]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # it starts to scale past max_position_embeddings, where no context reaches
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
"""Each gives the scaled frequencies and the waves' amplitude."""


def rotated_share(rope: Rope) -> float:
    """Of a head, the part that its table covers."""
    return 1.0 if rope["rope_type"] == "proportional" else rope["partial_rotary_factor"]


def short_length(config: Mapping[str, Any]) -> int:
    """The longest sequence that gets the short factors; 0 if the angles do not depend on a sequence's length."""
    ropes = [read_rope(config, layer_type) for layer_type in (FULL, SLIDING)]
    lengths = {rope["original_max_position_embeddings"] for rope in ropes if rope["rope_type"] == "longrope"}
    if len(lengths) > 1:
        raise StartupError("The model's layers differ in original_max_position_embeddings; choose another model.")
    return max(lengths, default=0)


def rotary_table(config: Mapping[str, Any], head_size: int, positions: int, layer_type: str = FULL) -> Tensor:
    """float32 `[positions, width]`: the cosines, then the sines, for the part of a head that turns.

    They are those of a sequence that is `positions` long.
    """
    rope = read_rope(config, layer_type)
    if (scaling := SCALINGS.get(rope["rope_type"])) is None:
        raise StartupError(f"Rotary scaling {rope['rope_type']!r} is not supported; use one of: {', '.join(SCALINGS)}.")
    width = int(head_size * rotated_share(rope))
    # In float32, as the models were trained: at long positions, exact angles would be different ones.
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    frequencies, amplitude = scaling(rope, frequencies, positions)
    table = torch.empty(positions, 2 * len(frequencies))
    for first in range(0, positions, _ROWS_AT_ONCE):
        rows = table[first : first + _ROWS_AT_ONCE]
        angles = torch.outer(torch.arange(first, first + len(rows), dtype=torch.float32), frequencies).double()
        rows.copy_(amplitude * torch.cat([angles.cos(), angles.sin()], dim=1))
    return table


class RotaryTables(dict[str, Tensor]):
    """One table for each type of layer, made on first use: the whole context's rows, and then any `short_rows`."""

    def __init__(self, config: Mapping[str, Any], head_size: int, max_model_len: int, device: torch.device) -> None:
        short = short_length(config)
        self.short_rows = range(max_model_len, max_model_len + short) if short < max_model_len else range(0)
        self._config, self._head_size, self._device = config, head_size, device
        self._lengths = max_model_len, len(self.short_rows)

    def __missing__(self, layer_type: str) -> Tensor:
        return self.for_heads(layer_type, self._head_size)

    def for_heads(self, layer_type: str, head_size: int) -> Tensor:
        """For a type of layer whose heads have a size of their own."""
        if layer_type in self:
            return self[layer_type]
        tables = [rotary_table(self._config, head_size, length, layer_type) for length in self._lengths]
        return self.setdefault(layer_type, torch.cat(tables).to(self._device))

    def reserve_rows(self, count: int) -> None:
        """Room after each table's own rows, for `compose`. Layers keep the same tensors, which grow."""
        for table in self.values():
            if len(table) < (total := sum(self._lengths) + count):
                table.resize_(total, table.shape[1])

    def compose(self, positions: Tensor, default_sections: Sequence[int]) -> Tensor:
        """M-RoPE: each wave turns by one of a row's three `positions`. The result is the `rotary_rows` of the angles,
        which hold until the next call. The waves take turns among the three, until the last two have their sections."""
        first = sum(self._lengths)
        for layer_type, table in self.items():
            _, lines, columns = read_rope(self._config, layer_type).get("mrope_section", default_sections)
            waves = torch.arange(table.shape[1] // 2, device=self._device).repeat(2)
            axes = waves % 3 * (waves < 3 * torch.where(waves % 3 == 1, lines, columns))
            table[first : first + len(positions)] = table.gather(0, positions[:, axes])
        return torch.arange(first, first + len(positions), device=self._device)
