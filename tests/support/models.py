import contextlib
import json
import random
import re
import shutil
from collections import defaultdict
from dataclasses import dataclass, field

import pytest
import torch

from tercet.model.config import ModelConfig
from tercet.model.fetch import fetch_folder
from tercet_worker.config import EngineConfig
from tercet_worker.distributed.group import SINGLE_RANK
from tercet_worker.kernels.reference import ReferenceKernels
from tercet_worker.loading.loader import load
from tercet_worker.loading.model import load_model, open_checkpoint
from tests.support.batches import with_empty_caches

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
_MODEL_FLAGS = "max_model_len", "trust_remote_code", "convert", "pooler_config", "limit_mm_per_prompt"


def prose(sentences, seed=0):
    """Varied English, about 13 tokens a sentence."""
    rng = random.Random(seed)
    who = ["The baker", "A tired pilot", "My neighbour", "The committee", "Every student", "An old fox"]
    did = ["counted", "painted", "forgot", "carried", "described", "repaired"]
    what = ["bridges", "letters", "clocks", "apples", "telescopes", "ladders"]
    when = ["before dawn", "in the rain", "on Tuesday", "without help", "near the harbour", "last winter"]
    return " ".join(
        f"{rng.choice(who)} {rng.choice(did)} {rng.randrange(2, 999)} {rng.choice(what)} {rng.choice(when)}."
        for _ in range(sentences)
    )


def save_tiny_llama(folder, dtype=torch.float32, seed=0, shard="1GB", **changes):
    """A random model whose sizes are no multiple of any tile, saved by transformers and returned in float32."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 6, "num_key_value_heads": 2}
    rest = {"vocab_size": 301, "num_hidden_layers": 2, "max_position_embeddings": 512, "initializer_range": 0.1}
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(**sizes | rest | changes)).requires_grad_(False).eval()
    for name, parameter in model.named_parameters():
        if "bias" in name or "norm" in name:  # these start as zeros and ones, which would hide mistakes
            parameter += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def save_quick_chat_model(folder, seed=0):
    """Random weights behind the chat model's tokenizer, for tests of what surrounds the model."""
    save_tiny_llama(
        folder, torch.float16, seed, vocab_size=49152, max_position_embeddings=8192, tie_word_embeddings=True
    )
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copy(fetch_folder(CHAT_MODEL, weights=False) / name, folder)
    return folder


def engine_config(folder, overrides=None, runner="generate", **flags):
    """From a bare folder. `flags` are the model's and the engine's, mixed."""
    own = {name: flags.pop(name) for name in _MODEL_FLAGS if name in flags}
    return EngineConfig(ModelConfig.from_folder(folder, hf_overrides=overrides, runner=runner, **own), **flags)


def weightless_config(folder, hf_config, **flags):
    (folder / "config.json").write_text(json.dumps({"vocab_size": 301, "max_position_embeddings": 512} | hf_config))
    return engine_config(folder, **flags)


def build_model(folder, overrides=None, *, kernels=None, group=SINGLE_RANK, **flags):
    """With no engine around it, and by default on the reference kernels in float32."""
    config = engine_config(folder, overrides, **flags)
    kernels = kernels or ReferenceKernels(torch.device("cpu"), torch.float32)
    return load_model(config, open_checkpoint(config), kernels, group).model


def forward_logits(model, batch, block_size=16, num_blocks=16):
    """Of every row, from an empty cache."""
    return model.logits(model(*with_empty_caches(model, batch, block_size, num_blocks)))


@contextlib.contextmanager
def open_engine(folder, **options):
    options = {"kernels": "cpu", "num_gpu_blocks_override": 256, "num_threads": torch.get_num_threads()} | options
    threads = torch.get_num_threads()
    engine = load(engine_config(folder, **options)).engine
    if options["kernels"] == "cpu":
        torch.set_num_threads(threads)  # for the references; the sampler's tensors are too small to be split
    try:
        yield engine
    finally:
        engine.model.kernels.close()


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish: object = None
    error: str = ""
    cached_tokens: int = field(default=0, compare=False)


def run(engine, *requests, late=()):
    """Each request's answer, in order. The `late` ones arrive once the first has ten tokens."""
    for request in requests:
        engine.add(request)
    answers, waiting = defaultdict(Answer), list(late)
    while not engine.idle:
        while waiting and len(answers[requests[0].id].token_ids) >= 10:
            engine.add(waiting.pop(0))
        for update in engine.step():
            answer = answers[update.id]
            assert answer.finish is None, "an update came after the last"
            answer.token_ids += update.token_ids
            answer.logprobs += update.logprobs
            answer.prompt_logprobs += update.prompt_logprobs
            answer.cached_tokens += update.cached_tokens
            answer.finish, answer.error = update.finish_reason, update.error
    assert engine.scheduler.stats.kv_cache_usage == 0
    return [answers[request.id] for request in (*requests, *late)]


def logprob_errors(reference_model, prompt, answer):
    """At each position, the largest gap to transformers among the logprobs reported, the alternatives included."""
    expected = reference_model(torch.tensor([[*prompt, *answer.token_ids]])).logits[0].log_softmax(-1)
    positions = answer.prompt_logprobs + answer.logprobs
    assert [position.token_ids[0] for position in positions] == [*prompt[1:], *answer.token_ids]
    gaps = [row[one.token_ids] - torch.tensor(one.logprobs) for row, one in zip(expected, positions, strict=False)]
    return torch.stack([gap.abs().max() for gap in gaps])


def worst_error(reference_model, prompt, answer):
    return logprob_errors(reference_model, prompt, answer).max().item()


def worst_error_but_for_ties(reference_model, prompts_and_answers):
    """Rounding can turn a near tie in a router or an indexer, so a model with one is excused a tenth of its tokens."""
    errors = torch.cat([logprob_errors(reference_model, *pair) for pair in prompts_and_answers])
    chooses = any(re.search("Router|Experts|Indexer", type(module).__name__) for module in reference_model.modules())
    return errors.quantile(0.9 if chooses else 1.0).item()
