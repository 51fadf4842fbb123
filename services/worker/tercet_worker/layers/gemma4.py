"""The layers that only Gemma 4 has: experts beside an MLP, and an input of each layer's own for every token."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from tercet_worker.kernels.base import Batch
from tercet_worker.kernels.operations.elementwise import Columns, ElementwiseOperations, Normalized, columns_of
from tercet_worker.layers.decoder_layer import DecoderLayer, Mixer
from tercet_worker.layers.experts import ExpertActivation, MixtureOfExperts, Routing
from tercet_worker.layers.linear import UnsplitLinear
from tercet_worker.layers.mlp import GatedMLP
from tercet_worker.layers.norm import RMSNorm
from tercet_worker.layers.weights import WeightLoader


def _norm(loader: WeightLoader, config: Mapping[str, Any], module: str) -> RMSNorm:
    return RMSNorm(loader.under(module), config["hidden_size"], config["rms_norm_eps"])


class PerLayerInputs(nn.Module):
    """All the layers' inputs, side by side: a second embedding of the token, and a projection of the first."""

    def __init__(self, loader: WeightLoader, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.kernels, self.elementwise = loader.kernels, loader.kernels.operations(ElementwiseOperations)
        size, width = config["hidden_size"], config["hidden_size_per_layer_input"]
        total, tokens = width * config["num_hidden_layers"], config["vocab_size_per_layer_input"]
        self.table = self.kernels.matrix(loader.take_weight("embed_tokens_per_layer.weight", tokens, total))
        self.projection = self.kernels.matrix(loader.take_weight("per_layer_model_projection.weight", total, size))
        self._stand_in = config.get("pad_token_id") or 0  # for the rows of images and audio
        # The projection's multiplier goes into the eps, and the table's into the divisor and the scale of the sum.
        norm, self.scale = loader.under("per_layer_projection_norm"), (width / 2) ** 0.5
        self.norm = RMSNorm(norm, width, config["rms_norm_eps"] * size, divisor=width**0.5)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.kernels.linear(x, self.projection)
        x = self.elementwise.join([Normalized(columns_of(x), self.norm.weight, self.norm.eps)])
        return self.elementwise.add(x, self.kernels.embed(self.table, batch, self._stand_in), self.scale)


class _Experts(nn.Module):
    def __init__(self, loader: WeightLoader, config: Mapping[str, Any]) -> None:
        super().__init__()
        size, count = config["hidden_size"], config["num_experts"]
        routing = Routing(config["top_k_experts"], scales=loader.copy("router.per_expert_scale", count))
        self.kernels, self.router_scale = loader.kernels, loader.copy("router.scale", size) / size**0.5
        self.input_norm = _norm(loader, config, "pre_feedforward_layernorm_2")
        self.output_norm = _norm(loader, config, "post_feedforward_layernorm_2")
        shape, activation = (size, config["moe_intermediate_size"], count), ExpertActivation("gelu_tanh")
        self.experts = MixtureOfExperts(loader, *shape, routing, activation=activation, router="router.proj")

    def forward(self, stream: Tensor, batch: Batch) -> Tensor:
        router_input, _ = self.kernels.rms_norm(stream, self.router_scale, self.input_norm.eps)
        x = self.experts.forward(self.input_norm.forward(stream)[0], batch, router_input)
        return self.output_norm.forward(x)[0]


class Gemma4Layer(DecoderLayer):
    """`forward` goes as far as the MLP, and `finish` does the rest."""

    def __init__(self, loader: WeightLoader, config: Mapping[str, Any], index: int, mixer: Mixer, wide: bool) -> None:
        size, width = config["hidden_size"], config["hidden_size_per_layer_input"] or 0
        mlp = GatedMLP(loader.under("mlp"), size, config["intermediate_size"] * (2 if wide else 1), "gelu_tanh")
        before = [_norm(loader, config, name) for name in ("input_layernorm", "pre_feedforward_layernorm")]
        after_mlp = _norm(loader, config, "post_feedforward_layernorm_1") if config["enable_moe_block"] else None
        after = _norm(loader, config, "post_attention_layernorm"), after_mlp
        super().__init__(before[0], mixer, before[1], mlp, after)
        self.experts = _Experts(loader, config) if config["enable_moe_block"] else None
        self.output_norm = _norm(loader, config, "post_feedforward_layernorm")
        self.elementwise, scalar = loader.kernels.operations(ElementwiseOperations), loader.take("layer_scalar", 1)
        self.scale = 1.0 if scalar.is_meta else float(scalar)
        self.input_columns = (index * width, width) if width else None
        if width:
            self.input_gate = UnsplitLinear(loader, "per_layer_input_gate", size, width)
            self.input_projection = UnsplitLinear(loader, "per_layer_projection", width, size)
            self.input_norm = _norm(loader, config, "post_per_layer_input_norm")

    def finish(self, x: Tensor, stream: Tensor, inputs: Tensor | None, batch: Batch) -> Tensor:
        """From the MLP's result and the residual stream before it, the whole stream. `inputs` are `PerLayerInputs`'."""
        x, _ = self.output_norm.forward(x, self.experts.forward(stream, batch) if self.experts else None)
        if inputs is not None and self.input_columns:
            stream = self.elementwise.add(x, stream)
            x = self.input_gate.forward(stream, batch)
            x = self.elementwise.multiply(Columns(inputs, *self.input_columns), x, "gelu_tanh")
            x, _ = self.input_norm.forward(self.input_projection.forward(x, batch))
        return self.elementwise.add(x, stream, self.scale)
