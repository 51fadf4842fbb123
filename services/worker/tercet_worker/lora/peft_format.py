"""Reads what PEFT saves, and refuses whatever would make PEFT compute something other than plain LoRA."""

import hashlib
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import regex
import safetensors
from numpy.typing import NDArray

from tercet.model.checkpoint import ADAPTER_WEIGHTS
from tercet.runtime.errors import quoted
from tercet_worker.config import LoraWeights
from tercet_worker.lora import peft_config
from tercet_worker.lora.base_weights import FORMATS, BaseWeights, to_float32
from tercet_worker.lora.errors import BadAdapter, not_adaptable
from tercet_worker.lora.peft_config import LoraConfig
from tercet_worker.models.tensor_names import canonical_name, is_tower_tensor

MAX_CONFIG_BYTES = 1 << 20
_log = logging.getLogger(__name__)
_Pair = dict[str, NDArray[np.float32]]  # by side, A or B
_MAX_NAME_LEN = 256
_LORA = regex.compile(r"(?P<path>[\w.]+)\.lora_(?:(?P<side>[AB])\.weight|embedding_(?P<side>[AB]))")
_PROJECTION = regex.compile(r"(?:model|backbone)\.(?:text_model\.)?(layers\.\d+\.[\w.]+)")
_PEFT_WRAPPERS = regex.compile(r"\.(?:base_layer|modules_to_save|original_module)(?=\.)")


class Files(NamedTuple):
    config: bytes
    weights: bytes

    @property
    def digest(self) -> str:
        return hashlib.sha256(hashlib.sha256(self.config).digest() + hashlib.sha256(self.weights).digest()).hexdigest()


class BaseModelInfo(NamedTuple):
    """What an adapter is checked against."""

    shapes: Mapping[str, tuple[int, int]]
    max_rank: int
    weights: BaseWeights = BaseWeights()

    @property
    def max_bytes(self) -> int:
        own = self.max_rank * sum(map(sum, self.shapes.values()))
        return MAX_CONFIG_BYTES + 4 * (own + self.weights.extra_values(self.max_rank))


def read(files: Files, model: BaseModelInfo) -> LoraWeights:
    config = peft_config.read(files.config)
    pairs, copies, text_only = _read_tensors(files.weights, model.weights)
    _check_saved_modules(config, copies, model.weights)
    paths, untargeted = dict[str, str](), list[str]()  # each projection's path in PEFT's model, and those left out
    for path, pair in pairs.items():
        if len(pair) < 2:
            raise BadAdapter(f"{quoted(path)} lacks lora_A or lora_B")
        projection = _PROJECTION.fullmatch(canonical_name(path))
        if not config.targets(path):
            untargeted.append(path)
        elif projection and projection[1] in model.shapes and projection[1] not in paths:
            paths[projection[1]] = path
        elif all(side.any() for side in pair.values()):  # a pair with a side of zeros adds nothing
            raise not_adaptable(path)
    if not paths:
        raise BadAdapter("its target_modules names none of its weights" if untargeted else "it has no weights")
    if not config.init_lora_weights:
        _check_none_is_left_random(config, paths, model)
    if untargeted:
        _log.warning("Ignoring, as PEFT does, LoRA weights that target_modules leaves out, such as %s", untargeted[0])
    modules = {name: _scaled(name, path, pairs[path], config, model) for name, path in paths.items()}
    return LoraWeights(files.digest, modules, text_only)


def _read_tensors(content: bytes, base: BaseWeights) -> tuple[dict[str, _Pair], set[str], bool]:
    """The LoRA matrices by their module's path, the names of the base's tensors of which there are copies, and
    whether it changes an encoder."""
    try:
        tensors: list[tuple[str, Any]] = safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError:
        raise BadAdapter(f"{ADAPTER_WEIGHTS} is damaged") from None
    pairs, copies, text_only = dict[str, _Pair](), set[str](), False
    for saved, stored in sorted(tensors, key=lambda tensor: tensor[0]):
        name = saved.removeprefix("base_model.model.")
        if is_tower_tensor(name):  # training on text alone leaves its lora_B as zeros
            text_only |= ".lora_A." not in name and any(stored["data"])
            continue
        if len(name) < _MAX_NAME_LEN and (lora := _LORA.fullmatch(name)):
            if stored["dtype"] not in FORMATS or len(stored["shape"]) != 2:
                raise BadAdapter(f"{quoted(name)} is not a matrix of 16- or 32-bit floats")
            values = np.frombuffer(stored["data"], FORMATS[stored["dtype"]]).reshape(stored["shape"])
            pairs.setdefault(lora["path"], {})[lora["side"]] = to_float32(values)
        elif (name := canonical_name(_PEFT_WRAPPERS.sub("", name))) not in base.names:
            raise BadAdapter(f"{quoted(saved)} is neither a LoRA matrix nor a copy of one of the model's tensors")
        elif base.matches(name, stored["dtype"], stored["shape"], stored["data"]):
            copies.add(name)
        else:
            raise BadAdapter(f"it changes the model's own {name}, as LoRA cannot; merge it into the model")
    return pairs, copies, text_only


def _check_saved_modules(config: LoraConfig, copies: set[str], base: BaseWeights) -> None:
    for name in base.names:
        saved = any(f".{module}." in f".{name}" for module in config.modules_to_save or ())
        if saved and name not in copies and not is_tower_tensor(name):
            raise BadAdapter(f"its modules_to_save covers {name}, which {ADAPTER_WEIGHTS} lacks")


def _check_none_is_left_random(config: LoraConfig, paths: Mapping[str, str], model: BaseModelInfo) -> None:
    name, path = next(iter(paths.items()))
    for absent in model.shapes.keys() - paths.keys():
        if config.targets(path.removesuffix(name) + absent):
            raise BadAdapter(f"its target_modules names {absent}, which has no weights, and PEFT would make them up")


def _scaled(
    name: str, path: str, pair: _Pair, config: LoraConfig, model: BaseModelInfo
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    (height, width), down, up, rank = model.shapes[name], pair["A"], pair["B"], len(pair["A"])
    if not rank or down.shape != (rank, width) or up.shape != (height, rank):
        raise BadAdapter(f"{name} has shapes that are for another model")
    if rank > model.max_rank:
        raise BadAdapter(f"its rank is {rank}, and --max-lora-rank is {model.max_rank}")
    if rank != config.rank(path):
        raise BadAdapter(f"{name} has weights of rank {rank}, but r or rank_pattern makes it {config.rank(path)}")
    with np.errstate(all="ignore"):
        up = up * np.float32(config.scale(path))
    # On a GPU every row meets every slot's weights, as a product with zero, so one that overflowed would spoil all.
    if not all((np.abs(values) < np.finfo(np.float16).max).all() for values in (down, up)):
        raise BadAdapter(f"{name} holds a value that is too large, or not a number")
    return down, up
