"""The table of rotary angles."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tercet.errors import StartupError


def rotary_table(config: Mapping[str, Any], head_size: int, positions: int) -> Tensor:
    """float32 `[positions, head_size]`: the cosines, then the sines."""
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
    # In float32, as the models were trained: at long positions, exact angles would be different ones.
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            pass
        case "linear":
            frequencies = frequencies / rope["factor"]
        case "llama3":
            # Waves that turn often within the original context stay, slow ones are stretched, and the rest are blended.
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(
                0, 1
            )
            frequencies = kept * frequencies + (1 - kept) * frequencies / rope["factor"]
        case other:
            raise StartupError(
                f"Rotary scaling {other!r} is not supported; choose a model with none, linear or llama3."
            )
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies).double()
    return torch.cat([angles.cos(), angles.sin()], dim=1).float()
