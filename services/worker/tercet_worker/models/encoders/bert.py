"""BERT. The other encoders are BERTs with other names for their tensors and settings."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from tercet.model.config import ModelConfig
from tercet_worker.config import PoolingParams
from tercet_worker.kernels.base import Activation, Batch, Cache, LayerCache
from tercet_worker.layers.attention import EncoderAttention
from tercet_worker.layers.mlp import EncoderMLP
from tercet_worker.layers.norm import load_layer_norm
from tercet_worker.layers.pooler import load_head_linear, type_ids
from tercet_worker.layers.weights import WeightLoader
from tercet_worker.models.base import PoolingModel

_ACTIVATIONS: dict[str, Activation] = {  # by transformers' names
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class BertLayer(nn.Module):
    qkv_names = "attention.self.query", "attention.self.key", "attention.self.value"
    output_name = "attention.output.dense"
    mlp_names = "intermediate.dense", "output.dense"
    norm_names = "attention.output.LayerNorm", "output.LayerNorm"

    def __init__(self, loader: WeightLoader, config: Mapping[str, Any]) -> None:
        super().__init__()
        size, heads, max_len = config["hidden_size"], config["num_attention_heads"], config["max_position_embeddings"]
        self.kernels, activation = loader.kernels, _ACTIVATIONS[config["hidden_act"]]
        self.attention = EncoderAttention(loader, self.qkv_names, self.output_name, size, heads, max_len)
        self.mlp = EncoderMLP(loader, *self.mlp_names, size, config["intermediate_size"], activation)
        self.attention_norm, self.mlp_norm = (
            load_layer_norm(loader.under(name), size, config["layer_norm_eps"]) for name in self.norm_names
        )

    def forward(self, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        x, _ = self.kernels.layer_norm(self.attention.forward(x, cache, batch), self.attention_norm, residual=x)
        return self.kernels.layer_norm(self.mlp.forward(x), self.mlp_norm, residual=x)[0]


class Bert(PoolingModel):
    body = "bert"  # the module that holds the encoder, in a checkpoint that has a head
    stack, layer_class = "encoder.layer", BertLayer
    # The two layers of a sequence classifier.
    dense_name, dense_activation = "{body}pooler.dense", "tanh"
    classifier_name = "classifier"

    @classmethod
    def with_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        return {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2, **hf_config}

    @classmethod
    def supports(cls, hf_config: Mapping[str, Any]) -> bool:
        return cls.with_defaults(hf_config)["hidden_act"] in _ACTIVATIONS

    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        super().__init__(model, loader.kernels)
        self.config = config = self.with_defaults(model.hf_config)
        size = self.hidden_size = config["hidden_size"]
        pooler, self.num_types = self.pooler, config["type_vocab_size"]
        has_head = any(name.startswith(f"{self.body}.") for name in loader.weights.names)
        body = loader.under(self.body) if has_head else loader

        tables, stack = body.under("embeddings"), body.under(self.stack)
        self.words = tables.copy("word_embeddings.weight", self.vocab_size, size, dtype=self.kernels.dtype)
        self.positions = tables.copy("position_embeddings.weight", config["max_position_embeddings"], size)
        self.types = tables.copy("token_type_embeddings.weight", self.num_types, size) if self.num_types else None
        self.norm = load_layer_norm(tables.under("LayerNorm"), size, config["layer_norm_eps"])
        layers = [self.layer_class(stack.under(str(index)), config) for index in range(config["num_hidden_layers"])]
        self.layers, self.cache_specs = nn.ModuleList(layers), [layers[0].attention.cache_spec]
        if pooler.spec.head == "sequence":
            dense = loader.under(self.dense_name.format(body=body.prefix))
            pooler.head.append(load_head_linear(dense, size, size, self.dense_activation))
        if pooler.spec.head != "none":
            classifier = loader.under(self.classifier_name if pooler.spec.head == "sequence" else "classifier")
            pooler.head.append(load_head_linear(classifier, size, pooler.spec.output_size))
        # The checkpoint may have heads for other tasks. A tensor left over in the layers is still a mistake.
        loader.weights.discard(*(name for name in loader.weights.names if not name.startswith(stack.prefix)))

    def position_ids(self, batch: Batch) -> Tensor:
        return batch.positions

    def prepare(self, batch: Batch, inputs: Sequence[PoolingParams]) -> Batch:
        x = self.words.index_select(0, batch.token_ids).float()
        if self.types is not None:
            types = type_ids(inputs, batch, self.num_types, self.kernels)
            x += self.types[0] if types is None else self.types.index_select(0, types)
        x += self.positions.index_select(0, self.position_ids(batch))
        return batch._replace(embeds=x)

    def forward(self, batch: Batch, cache: list[Cache]) -> Tensor:
        assert isinstance(cache[0], LayerCache)
        x, _ = self.kernels.layer_norm(self.kernels.input_embeds(batch, self.hidden_size), self.norm)
        for layer in self.layers:
            x = layer.forward(x, cache[0], batch)
        return x
