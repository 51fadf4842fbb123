"""Reads what PEFT saves, and refuses whatever would make PEFT compute something other than plain LoRA."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import regex
import safetensors
from numpy.typing import NDArray

from tercet.adapter_files import CONFIG, WEIGHTS
from tercet.checkpoint import naming_the_line
from tercet.errors import quoted
from tercet_worker.engine.messages import Adapter

MAX_CONFIG_BYTES = 1 << 20
_DTYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
_TENSOR = regex.compile(
    r"(?:base_model\.model\.)?(?P<path>(?:\w+\.)*?(?P<module>layers\.\d+\.\w+\.\w+))\.lora_(?P<side>[AB])\.weight"
)
_NOT_PLAIN = (
    *("use_dora", "use_qalora", "lora_bias", "modules_to_save", "trainable_token_indices", "target_parameters"),
    *("layer_replication", "alora_invocation_tokens", "arrow_config", "use_bdlora", "fan_in_fan_out"),
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_PATTERN_TIMEOUT_S = 0.05


class BadAdapter(Exception):
    """The message ends the sentence "The adapter cannot be used: ..."."""


class Files(NamedTuple):
    config: bytes
    weights: bytes

    @property
    def digest(self) -> str:
        return hashlib.sha256(hashlib.sha256(self.config).digest() + hashlib.sha256(self.weights).digest()).hexdigest()


class Room(NamedTuple):
    """What the model has for an adapter."""

    shapes: Mapping[str, tuple[int, int]]
    max_rank: int

    @property
    def max_bytes(self) -> int:
        return MAX_CONFIG_BYTES + 4 * self.max_rank * sum(map(sum, self.shapes.values()))


def read(files: Files, room: Room) -> Adapter:
    config, pairs = _read_config(files.config), dict[str, dict[str, NDArray[np.float32]]]()
    try:
        tensors = safetensors.deserialize(files.weights)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError:
        raise BadAdapter(f"{WEIGHTS} is damaged") from None
    modules: dict[str, str] = {}  # their paths in PEFT's model
    for name, stored in sorted(tensors, key=lambda tensor: tensor[0]):
        match = _TENSOR.fullmatch(name) if len(name) < 256 and "vision" not in name else None
        if (
            not match
            or match["module"] not in room.shapes
            or modules.setdefault(match["module"], match["path"]) != match["path"]
        ):
            raise BadAdapter(f"{quoted(name)} is not for one of this model's attention or MLP projections")
        if stored["dtype"] not in _DTYPES or len(stored["shape"]) != 2:
            raise BadAdapter(f"{quoted(name)} is not a matrix of 16- or 32-bit floats")
        values = np.frombuffer(stored["data"], _DTYPES[stored["dtype"]]).reshape(stored["shape"])
        if stored["dtype"] == "BF16":  # the high half of a float32
            values = (values.astype(np.uint32) << 16).view(np.float32)
        pairs.setdefault(match["module"], {})[match["side"]] = values.astype(np.float32)
    if not pairs:
        raise BadAdapter("it has no weights")
    return Adapter(
        files.digest, {name: _scaled(name, modules[name], pair, config, room) for name, pair in pairs.items()}
    )


def _read_config(content: bytes) -> dict[str, Any]:
    with naming_the_line(CONFIG, BadAdapter, end=""):
        config = json.loads(content)
    if not isinstance(config, dict) or config.get("peft_type", "LORA") != "LORA":
        raise BadAdapter("its peft_type is not LORA")
    for key in _NOT_PLAIN:
        if config.get(key):
            raise BadAdapter(f"{key} is not supported")
    if config.get("bias", "none") != "none":
        raise BadAdapter("bias is not supported")
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        raise BadAdapter("its init_lora_weights changes the base model; have PEFT convert it to plain LoRA")
    return config


def _scaled(
    name: str, path: str, pair: dict[str, NDArray[np.float32]], config: dict[str, Any], room: Room
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    if len(pair) < 2:
        raise BadAdapter(f"{name} lacks lora_A or lora_B")
    (height, width), down, up, rank = room.shapes[name], pair["A"], pair["B"], len(pair["A"])
    if not rank or down.shape != (rank, width) or up.shape != (height, rank):
        raise BadAdapter(f"{name} has shapes that are for another model")
    if rank > room.max_rank:
        raise BadAdapter(f"its rank is {rank}, and --max-lora-rank is {room.max_rank}")
    with np.errstate(all="ignore"):
        up = up * np.float32(_alpha(config, path) / (math.sqrt(rank) if config.get("use_rslora") else rank))
    # On a GPU every row meets every slot's weights, as a product with zero, so one that overflowed would spoil all.
    if not all((np.abs(values) < np.finfo(np.float16).max).all() for values in (down, up)):
        raise BadAdapter(f"{name} holds a value that is too large, or not a number")
    return down, up


def _alpha(config: dict[str, Any], path: str) -> float:
    """A key of `alpha_pattern` is a regular expression for the end of a module's path."""
    try:
        for pattern, alpha in (config.get("alpha_pattern") or {}).items():
            if regex.match(rf"(.*\.)?({pattern})$", path, timeout=_PATTERN_TIMEOUT_S, concurrent=True):
                return float(alpha)
        return float(config.get("lora_alpha", 8))
    except (AttributeError, TypeError, ValueError, OverflowError, TimeoutError, regex.error):
        raise BadAdapter("lora_alpha or alpha_pattern is not valid") from None
