"""The sizes and the tensors of the recurrent mixers."""

from typing import NamedTuple, Self

from tercet.model.gguf.architectures.keys import Keys
from tercet.model.gguf.architectures.modules import Wanted, linear, norm
from tercet.model.gguf.source import Changes, Order, Run


class RecurrentSizes(NamedTuple):
    """Mamba-2 calls the key heads groups, and their size that of the state."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    width: int  # of the convolution

    @classmethod
    def of(cls, keys: Keys) -> Self:
        names = "group_count", "time_step_rank", "state_size", "inner_size", "conv_kernel"
        key_heads, heads, key_size, inner, width = (keys.positive(f"ssm.{name}", int) for name in names)
        if heads % key_heads or inner % heads:
            raise keys.unsupported("ssm.time_step_rank", "it must be a multiple of the groups, and divide inner_size")
        return cls(key_heads, heads, key_size, inner // heads, width)

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.heads * self.value_size


def _rates(sizes: RecurrentSizes, module: str, rows: Order = ()) -> list[Wanted]:
    return [
        Wanted("ssm_a", f"{module}.A_log", (sizes.heads,), Changes(rows, exponentiated=True)),
        Wanted("ssm_dt.bias", f"{module}.dt_bias", (sizes.heads,), Changes(rows)),
    ]


def mamba(size: int, sizes: RecurrentSizes, module: str, *, bias: bool, convolution_bias: bool) -> list[Wanted]:
    channels = sizes.values + 2 * sizes.keys
    return [
        *linear("ssm_in", f"{module}.in_proj", (sizes.values + channels + sizes.heads, size), bias),
        Wanted("ssm_conv1d.weight", f"{module}.conv1d.weight", (channels, 1, sizes.width)),
        *([Wanted("ssm_conv1d.bias", f"{module}.conv1d.bias", (channels,))] if convolution_bias else []),
        *_rates(sizes, module),
        Wanted("ssm_d", f"{module}.D", (sizes.heads,)),
        norm("ssm_norm", f"{module}.norm", sizes.values),
        *linear("ssm_out", f"{module}.out_proj", (size, sizes.values), bias),
    ]


def delta_net(keys: Keys, size: int, sizes: RecurrentSizes) -> list[Wanted]:
    """Under Qwen3.5's names. In its files the value heads go round the key heads, where a checkpoint groups them."""
    key_heads, heads, key_size, value_size, width = sizes
    share, channels, is_next = heads // key_heads, 2 * sizes.keys + sizes.values, keys.architecture == "qwen3next"

    def grouped(unit: int, first: int = 0) -> Order:
        values = Run(first, (key_heads, share, unit), (unit, key_heads * unit, 1))
        return () if is_next or share == 1 else (Run(0, (first,), (1,)), values)

    def within_key_heads(*widths: int) -> list[Run]:
        """Parts of a Qwen3-Next tensor that has each key head's rows together."""
        return [Run(sum(widths[:n]), (key_heads, own), (sum(widths), 1)) for n, own in enumerate(widths)]

    qkv, gates = grouped(value_size, 2 * sizes.keys), grouped(value_size)
    inputs: dict[str, tuple[str, int, Order]] = {
        "qkv": ("attn_qkv", channels, qkv),
        "z": ("attn_gate", sizes.values, gates),
        "b": ("ssm_beta", heads, grouped(1)),
        "a": ("ssm_alpha", heads, grouped(1)),
    }
    if is_next:
        b, a = within_key_heads(share, share)
        inputs |= {"b": ("ssm_ba", 2 * heads, (b,)), "a": ("ssm_ba", 2 * heads, (a,))}
    if is_next and keys.has_tensor("ssm_in.weight"):  # older converters left it fused
        q, k, v, z = within_key_heads(key_size, key_size, share * value_size, share * value_size)
        inputs |= {
            "qkv": ("ssm_in", channels + sizes.values, (q, k, v)),
            "z": ("ssm_in", channels + sizes.values, (z,)),
        }
    return [
        *(
            Wanted(f"{name}.weight", f"linear_attn.in_proj_{part}.weight", (height, size), Changes(rows))
            for part, (name, height, rows) in inputs.items()
        ),
        Wanted("ssm_conv1d.weight", "linear_attn.conv1d.weight", (channels, 1, width), Changes(qkv)),
        *_rates(sizes, "linear_attn", grouped(1)),
        norm("ssm_norm", "linear_attn.norm", value_size),
        Wanted("ssm_out.weight", "linear_attn.out_proj.weight", (size, sizes.values), Changes(columns=gates)),
    ]
