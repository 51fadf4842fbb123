"""DistilBERT: a BERT with no token types."""

from collections.abc import Mapping
from typing import Any

from tercet_worker.models.encoders.bert import Bert, BertLayer

_BERT_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_layers": "num_hidden_layers",
    "activation": "hidden_act",
}


class DistilBertLayer(BertLayer):
    qkv_names = "attention.q_lin", "attention.k_lin", "attention.v_lin"
    output_name = "attention.out_lin"
    mlp_names = "ffn.lin1", "ffn.lin2"
    norm_names = "sa_layer_norm", "output_layer_norm"


class DistilBert(Bert):
    body = "distilbert"
    stack, layer_class = "transformer.layer", DistilBertLayer
    dense_name, dense_activation = "pre_classifier", "relu"

    @classmethod
    def with_defaults(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        renamed = {key: hf_config[own] for own, key in _BERT_KEYS.items() if own in hf_config}
        return super().with_defaults(hf_config) | renamed | {"type_vocab_size": 0, "layer_norm_eps": 1e-12}
