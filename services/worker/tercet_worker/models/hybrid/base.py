"""What the hybrid families share: a type for each layer."""

from collections.abc import Iterable
from typing import Any

from tercet.runtime.errors import StartupError
from tercet_worker.layers.rotary import FULL

LINEAR = "linear_attention"
"""transformers' type for a layer with a delta net or Mamba-2."""
_OLDER_NAMES = {"mamba": LINEAR, "attention": FULL}


def with_layer_types(config: dict[str, Any], implied: Iterable[str]) -> dict[str, Any]:
    """With a `layer_types` under today's names. `implied` is the family's rule for a config.json that lists none."""
    listed = config.get("layer_types") or config.get("layers_block_type") or list(implied)
    if not isinstance(listed, list) or not all(isinstance(kind, str) for kind in listed):
        raise StartupError(f"layer_types is {listed!r} in the model's configuration; make it a list of names.")
    if len(listed) < (count := config.get("num_hidden_layers") or 0):
        raise StartupError(f"The model's configuration has {count} layers, and types for {len(listed)}; mend either.")
    return config | {"layer_types": [_OLDER_NAMES.get(kind, kind) for kind in listed]}
