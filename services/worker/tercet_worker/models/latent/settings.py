"""Reads the settings that the latent families have beyond the common ones. The kernels trust these sizes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tercet.runtime.errors import StartupError
from tercet_worker.layers.latent_attention import LatentSizes
from tercet_worker.layers.rotary import read_rope


def invalid(key: str, value: object, wanted: str) -> StartupError:
    return StartupError(f"{key} is {value!r} in the model's configuration; make it {wanted}.")


def whole_number(config: Mapping[str, Any], key: str, least: int = 1) -> int:
    if type(value := config[key]) is not int or value < least:
        raise invalid(key, value, f"a whole number, at least {least}")
    return value


def for_each_layer(config: Mapping[str, Any], key: str, choices: Sequence[str]) -> list[str]:
    values, count = config[key], config["num_hidden_layers"]
    if not isinstance(values, list) or len(values) < count or any(value not in choices for value in values):
        raise invalid(key, values, f"a list with {' or '.join(map(repr, choices))} for each of the {count} layers")
    return values


def latent_sizes(config: Mapping[str, Any]) -> LatentSizes:
    absent = {"q_lora_rank"} if config["q_lora_rank"] is None else set()
    sizes = LatentSizes(*(0 if key in absent else whole_number(config, key) for key in LatentSizes._fields))
    if sizes.qk_rope_head_dim % 2:
        raise invalid("qk_rope_head_dim", sizes.qk_rope_head_dim, "even")
    return sizes


def attention_scale(config: Mapping[str, Any]) -> float:
    """YaRN's amplitude reaches only the values that turn. `mscale_all_dim` gives the whole head one."""
    rope, gain = read_rope(config), 1.0
    if rope["rope_type"] != "default" and (strength := rope.get("mscale_all_dim")):
        gain += 0.1 * strength * math.log(max(rope["factor"], 1))
    return gain**2 / math.sqrt(config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
