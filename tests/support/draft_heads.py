"""Random draft heads, saved under their published names, and what transformers' own layers make of them.

Each `save_...` returns a `Reference`.
"""

import contextlib
import json
import re
from collections.abc import Callable
from typing import NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm

from tercet_worker.engine.speculation import head as proposer
from tercet_worker.engine.speculation.planner import SpeculationPlanner
from tests.support.families import FAMILIES
from tests.support.tiny import text_model

_SPARSE = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
_QWEN = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
_AS_A_MODEL = {
    "deepseek_v3": _SPARSE,
    "deepseek_v32": _SPARSE,
    "glm4_moe": _SPARSE,
    "glm4_moe_lite": {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]},
    "glm_moe_dsa": _SPARSE | {"index_topk_pattern": "F"},
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_next": _QWEN | {"mlp_only_layers": []},
    "nemotron_h_latent": {"hybrid_override_pattern": "*E"},
}
"""The settings with which a model of the family has the layers of its prediction layer, and no others."""
PREDICTING_FAMILIES = list(_AS_A_MODEL)


class Reference(NamedTuple):
    features: Callable  # of each of these tokens
    head: Callable  # from tokens and the features before each, to the next features and the logits

    def logits(self, token_ids, num_real):
        """For the token after these, of which all but the first `num_real` are draft tokens."""
        token_ids = torch.tensor(token_ids)
        features = self.features(token_ids[: num_real - 1])
        for end in range(num_real, len(token_ids) + 1):
            following, logits = self.head(token_ids[1:end], features)
            features = torch.cat([features, following[-1:]])
        return logits[-1]


def _remembering(features):
    """Of a causal model, so those of a longer sequence serve."""
    known = []

    def remembered(token_ids):
        for longer, result in known:
            if longer[: len(token_ids)].equal(token_ids):
                return result[: len(token_ids)]
        known.append((token_ids, features(token_ids)))
        return known[-1][1]

    return remembered


def _edit_config(folder, **changes):
    (path := folder / "config.json").write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_with_prediction_layer(name, folder, change=lambda model, tensors: None, **settings):
    """`change` may edit the model, and the `enorm`, `hnorm` and `eh_proj`, before they are saved."""
    layer = FAMILIES[name](folder / "layer", **settings | _AS_A_MODEL[name])
    model = FAMILIES[name](folder, **settings)
    config, body = model.config.get_text_config(), layer.get_decoder()
    size, offset = config.hidden_size, float(name.startswith("qwen"))
    own = {norm: 1 - offset + 0.2 * torch.randn(size) for norm in ("enorm", "hnorm")}
    own["eh_proj"] = torch.randn(size, 2 * size) * 0.02
    change(model, own)
    model.save_pretrained(folder)

    if name.startswith("qwen"):
        modules = {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden", "eh_proj": "mtp.fc"}
        first_layer, final_norm = "mtp.layers.0", "mtp.norm"
    else:
        first_layer = "mtp.layers.0" if name.startswith("nemotron") else f"model.layers.{config.num_hidden_layers}"
        modules = {module: f"{first_layer}.{module}" for module in own}
        final_norm = "mtp.layers.1.final_layernorm" if "nemotron" in name else f"{first_layer}.shared_head.norm"
    tensors = load_file(folder / "model.safetensors") | {f"{modules[key]}.weight": own[key] for key in own}
    for key, tensor in load_file(folder / "layer" / "model.safetensors").items():
        if "visual" in key:
            continue
        if found := re.search(r"layers\.(\d)\.(.*)", key):
            tensors[f"{first_layer if found[1] == '0' else 'mtp.layers.1'}.{found[2]}"] = tensor
        elif re.search(r"\.norm(_f)?\.weight", key):
            tensors[f"{final_norm}.weight"] = tensor
    if name.startswith("deepseek"):  # these hold copies of the model's own
        tensors[f"{first_layer}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{first_layer}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    _edit_config(folder, num_nextn_predict_layers=1)
    eps = getattr(config, "layer_norm_epsilon", None) or config.rms_norm_eps

    def head(token_ids, features):
        parts = (model.get_input_embeddings()(token_ids), "enorm"), (features, "hnorm")
        x = torch.cat([rms_norm(part, [size], own[norm] + offset, eps) for part, norm in parts], 1) @ own["eh_proj"].T
        hidden = body(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]
        return hidden, model.lm_head(hidden)

    decoder = model.get_decoder()
    return Reference(_remembering(lambda ids: decoder(ids[None], use_cache=False).last_hidden_state[0]), head)


def save_eagle3(model, folder, *, layout="original", kind="llama", layers=None, known=None, window=None, **flags):
    """A head for transformers' `model`. It knows only `known` tokens if that is given, and has its own embedding in
    the layout `speculators`. `flags` are `norm_before_residual`, `norm_before_fc`, `fc_norm` and `norm_output`."""
    target = model.config.get_text_config()
    size, vocab_size, count = target.hidden_size, target.vocab_size, target.num_hidden_layers
    settings = {"hidden_size": size, "vocab_size": vocab_size, "num_hidden_layers": 1, "head_dim": 32}
    if window:
        settings |= {"layer_types": ["sliding_attention"], "sliding_window": window, "use_sliding_window": True}
    plain = text_model(kind, folder, **settings, rope_parameters={"rope_type": "default", "rope_theta": 300.0})
    body, eps, ids = plain.model, plain.config.rms_norm_eps, layers or [2, count // 2, count - 3]
    layer = body.layers[0]
    for module in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
        module.weight.data = 0.06 * torch.randn(module.out_features, 2 * size)
    own = {"fc.weight": 0.05 * torch.randn(size, len(ids) * size)}
    widths = {"layers.0.hidden_norm": size} | ({"input_norm": len(ids) * size} if flags.get("norm_before_fc") else {})
    widths |= {f"fc_norm.{index}": size for index in range(len(ids)) if flags.get("fc_norm")}
    own |= {f"{name}.weight": 1 + 0.2 * torch.randn(width) for name, width in widths.items()}
    token_ids = torch.arange(vocab_size)
    if known:
        token_ids = torch.cat([token_ids[: known // 2], token_ids[-(known // 2) :]])
        own["d2t"], own["t2d"] = token_ids - torch.arange(known), torch.isin(torch.arange(vocab_size), token_ids)
        own["lm_head.weight"] = plain.lm_head.weight[:known].clone()

    config, tensors = json.loads((folder / "config.json").read_text()), body.state_dict() | own
    extra = {"draft_vocab_size": len(token_ids), **flags}
    if layout == "speculators":
        extra |= {"speculators_model_type": "eagle3", "eagle_aux_hidden_state_layer_ids": layers}
        config = {"architectures": ["Eagle3Speculator"], "transformer_layer_config": config}
        flags, table = {"norm_before_residual": True} | flags, body.embed_tokens.weight
    else:
        extra |= {"eagle_config": {"eagle_aux_hidden_state_layer_ids": layers}} if layers else {}
        tensors = {key.replace("layers.0.", "midlayer."): one for key, one in tensors.items() if "embed" not in key}
        table = model.get_input_embeddings().weight
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | extra))

    def norm(x, name):
        return rms_norm(x, x.shape[1:], own[f"{name}.weight"], eps) if f"{name}.weight" in own else x

    def features(tokens):
        streams = model(tokens[None], output_hidden_states=True, use_cache=False).hidden_states
        x = torch.cat([norm(streams[at][0], f"fc_norm.{index}") for index, at in enumerate(ids)], 1)
        return norm(x, "input_norm") @ own["fc.weight"].T

    def head(tokens, features):
        positions, normalized = torch.arange(len(tokens)), norm(features, "layers.0.hidden_norm")
        x = torch.cat([layer.input_layernorm(table[tokens]), normalized], 1)[None]
        back = positions[:, None] - positions
        mask = torch.where((back >= 0) & (back < (window or len(tokens))), 0.0, -torch.inf)[None, None]
        x = layer.self_attn(x, position_embeddings=body.rotary_emb(x, positions[None]), attention_mask=mask)[0][0]
        x = x + (normalized if flags.get("norm_before_residual") else features)
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits = torch.full((len(tokens), vocab_size), -1e4)
        logits[:, token_ids] = body.norm(x) @ own.get("lm_head.weight", model.lm_head.weight).T
        return body.norm(x) if flags.get("norm_output") else x, logits

    return Reference(_remembering(features), head)


@contextlib.contextmanager
def drafting_always(count=3):
    """Whatever it costs. Gives a list that fills with each row's tokens, how many are real, and the head's logits."""
    rows, sample = [], proposer.SamplerOutput

    def noting(kernels, logits, drafts):
        for draft, own in zip(drafts, logits, strict=True):
            rows.append((draft.token_ids.tolist(), len(draft.parent.token_ids), own.to("cpu", copy=True)))
        return sample(kernels, logits, drafts)

    def num_draft_tokens(planner, sequence, *_):
        planner._proposer.acceptance_rate(sequence)
        return count

    with (
        patch.object(proposer, "SamplerOutput", noting),
        patch.multiple(SpeculationPlanner, _num_draft_tokens=num_draft_tokens, _break_even=lambda *_: 0),
    ):
        yield rows


def draft_errors(reference, rows):
    """For each row, the largest gap between its logits and the reference's."""
    unique = {(tuple(token_ids), num_real): None for token_ids, num_real, _ in rows}
    expected = {key: reference.logits(*key) for key in sorted(unique, key=lambda key: -key[1])}
    return torch.stack([(logits - expected[tuple(ids), num_real]).abs().max() for ids, num_real, logits in rows])
