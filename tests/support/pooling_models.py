"""Tiny random pooling checkpoints, and a way to run them through an engine."""

import contextlib
import random

import torch
import transformers

from tercet_worker.config import PoolingParams
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.loading.loader import load
from tests.support.models import engine_config

_SIZES = {"vocab_size": 301, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}
_SIZES |= {"intermediate_size": 100, "max_position_embeddings": 80, "initializer_range": 0.15}
_SIZES |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_DECODER = {"num_key_value_heads": 1, "head_dim": 16}
_OWN = {
    "distilbert": {"hidden_dim": 100},
    "modernbert": {"cls_token_id": 0, "sep_token_id": 2, "local_attention": 16},
    "deberta-v2": {"pooler_hidden_size": 48, "type_vocab_size": 2, "relative_attention": True},
    "t5": {"d_kv": 16, "d_ff": 100},
    "llama": _DECODER,
    "qwen3": _DECODER,
    "gemma3_text": _DECODER | {"sliding_window": 16},
}


def save_tiny(folder, family, auto_class="AutoModel", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | _OWN.get(family, {}) | changes)
    model = getattr(transformers, auto_class).from_config(config).requires_grad_(False).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:  # biases and norms start as constants, which would hide mistakes
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def prompts(*lengths):
    rng = random.Random(0)
    return [rng.choices(range(3, 301), k=length) for length in lengths]


@contextlib.contextmanager
def open_pooler(folder, overrides=None, **options):
    options.setdefault("kernels", "cpu")
    options.setdefault("num_threads", torch.get_num_threads())
    threads = torch.get_num_threads()
    loaded = load(engine_config(folder, overrides, "auto", num_gpu_blocks_override=64, **options))
    try:
        yield loaded
    finally:
        loaded.engine.model.kernels.close()
        torch.set_num_threads(threads)


def pool(loaded, inputs, settings=None):
    """Each input's values, flat."""
    engine, results = loaded.engine, {}
    for number, (token_ids, own) in enumerate(zip(inputs, settings or [PoolingParams()] * len(inputs), strict=True)):
        engine.add(Request(number, token_ids, SamplingParams(0), pooling=own))
    while not engine.idle:
        for update in engine.step():
            assert not update.error
            results[update.id] = torch.frombuffer(bytearray(update.pooled), dtype=torch.float32)
    return [results[number] for number in range(len(inputs))]


def assert_match(results, expected, tolerance=0.01):
    """The cpu kernels keep keys and values in float16."""
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(result, wanted.flatten(), atol=tolerance * wanted.abs().max().item(), rtol=0)
