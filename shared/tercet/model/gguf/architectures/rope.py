"""The `rope_parameters` that a GGUF file's keys and tensors stand for."""

import math

from tercet.model.gguf.architectures.keys import Config, Keys
from tercet.model.gguf.file import GgufFile

ROPE_FREQS, LONG_FACTORS, SHORT_FACTORS = (f"rope_{name}.weight" for name in ("freqs", "factors_long", "factors_short"))
_YARN_KEYS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "attention_factor": "yarn_attn_factor"}


def share(width: int, head_size: int) -> float:
    """Rounded up, since a model takes the width to be their product rounded down."""
    return math.ceil(width / head_size * 1e6) / 1e6


def sliding_rope(keys: Keys, theta: float = 10000.0) -> Config:
    """Of layers with a window, where they are not scaled."""
    return {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", float, theta)}


def rotary_sizes(keys: Keys, *, partial: bool = False) -> Config:
    """`Keys.sizes`, with the `rope_parameters`."""
    config = keys.sizes()
    return config | {"rope_parameters": read_rope(keys, config, partial=partial)}


def read_rope(
    keys: Keys, config: Config, *, partial: bool = False, mscale: float = 1, mscale_all_dim: float = 0
) -> Config:
    """With `partial`, only a part of each head may turn. The other two set YaRN's amplitude, as in transformers."""
    file, scaling, context = keys.file, f"{keys.prefix}rope.scaling.", config["max_position_embeddings"]
    rope: Config = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", float, 10000.0)}
    head_size = config["head_dim"]
    width = keys.positive("rope.dimension_count", int, head_size) if partial else head_size
    keys.expect("rope.dimension_count", min(width, head_size))
    if width % 2:
        raise file.error(f"turns {width} dimensions of each head, an odd number; convert the model again")
    if width < head_size:
        rope["partial_rotary_factor"] = share(width, head_size)
    if (kind := file.get(f"{scaling}type", str, "linear")) not in ("none", "linear", "yarn", "longrope"):
        raise file.unsupported(f"{scaling}type")
    newer, older = keys.optional("rope.scaling.factor", float), keys.optional("rope.scale_linear", float)
    factor = 1.0 if kind == "none" else newer or older or 1.0
    original = keys.optional("rope.scaling.original_context_length", int) or context
    amplitude = keys.positive("rope.scaling.attn_factor", float, 1.0)
    factors = read_factors(file, width // 2)
    if kind == "longrope" and LONG_FACTORS not in factors:
        raise file.error(f"sets {scaling}type to longrope, but lacks {LONG_FACTORS}; convert the model again")

    if kind == "yarn":
        if factors:
            raise file.unsupported(f"{scaling}type", f"it cannot go with {min(factors)}")
        rope |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
        stated = {name: keys.optional(f"rope.scaling.{key}", float) for name, key in _YARN_KEYS.items()}
        rope |= {name: value for name, value in stated.items() if value}
        if rope.get("attention_factor", 1) < 1:  # it was `attn_factor`, which llama.cpp and transformers both ignore
            del rope["attention_factor"]
        above, below = (1 + 0.1 * strength * math.log(max(factor, 1)) for strength in (mscale, mscale_all_dim))
        rope["attention_factor"] = amplitude * rope.get("attention_factor", above / below)
        return rope | {"truncate": file.get(f"{scaling}yarn_truncate", bool, keys.architecture != "gpt-oss")}
    if not factors and amplitude == 1:
        return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}
    # Llama 3's factors hold at every length, which is longrope with one list for both.
    always = factors.get(ROPE_FREQS, [1.0] * (width // 2))
    return rope | {
        "rope_type": "longrope",
        "long_factor": [factor * each for each in factors.get(LONG_FACTORS, always)],
        "short_factor": [factor * each for each in factors.get(SHORT_FACTORS, always)],
        "original_max_position_embeddings": original if LONG_FACTORS in factors else context,
        "attention_factor": amplitude,
    }


def read_factors(file: GgufFile, count: int) -> dict[str, list[float]]:
    """What each frequency is divided by. Where only the header is at hand, no weights run, and ones stand in."""
    names = [name for name in (ROPE_FREQS, LONG_FACTORS, SHORT_FACTORS) if name in file.tensors]
    if names not in ([], [ROPE_FREQS], [LONG_FACTORS, SHORT_FACTORS]):
        raise file.error(f"has the rotary factors {' and '.join(names)}, which make no set; convert the model again")
    factors: dict[str, list[float]] = {}
    for name in names:
        if (tensor := file.tensors[name]).type != "F32" or tensor.shape != (count,):
            raise file.error(f"has {name} as {tensor.type} {list(tensor.shape)}, and it must be F32 [{count}]")
        values = list(map(float, tensor.map().cast("f"))) if file.has_data else [1.0] * count
        if not all(0 < value < math.inf for value in values):
            raise file.error(f"has a value in {name} that is no positive number; download it again")
        factors[name] = values
    return factors
