"""Perplexity with `--quantization int8` against the checkpoint's own weights, on Python's manual.

Both engines score the same tokens, so the error of the ratio comes from the tokens' differences, and is small.
"""

import argparse
import math
import statistics
import time
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from tercet.model.config import ModelConfig
from tercet.model.fetch import fetch_folder
from tercet_worker.config import EngineConfig
from tercet_worker.engine.messages import Request, SamplingParams
from tercet_worker.loading.loader import load

_PASSAGE, _MOST_RATIO = 256, 1.01


def passages(folder: Path, tokens: int) -> list[list[int]]:
    """Spread evenly over the manual's paragraphs of prose, which it does not indent."""
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = dict.fromkeys(" ".join(text.split()) for text in paragraphs if text[:1].isupper() and len(text) > 150)
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("\n\n".join(prose), add_special_tokens=False).ids
    whole = len(ids) // _PASSAGE
    count = min(-(-tokens // _PASSAGE), whole)
    return [ids[number * whole // count * _PASSAGE :][:_PASSAGE] for number in range(count)]


def losses(config: EngineConfig, prompts: list[list[int]]) -> list[float]:
    """Of every token but each prompt's first."""
    started = time.process_time()
    engine, found = load(config).engine, []
    loaded = time.process_time()
    for number, prompt in enumerate(prompts):
        engine.add(Request(number, prompt, SamplingParams(1, prompt_logprobs=0)))
        while not engine.idle:
            found += [-place.logprobs[0] for update in engine.step() for place in update.prompt_logprobs]
    engine.model.kernels.close()
    print(
        f"{config.quantization or 'as stored':9}  perplexity {math.exp(statistics.fmean(found)):.3f}, "
        f"{loaded - started:.1f} CPU-seconds to load and {time.process_time() - loaded:.1f} to score"
    )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--num-threads", type=int)
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be positive")
    folder = fetch_folder(arguments.model, weights=True)
    prompts = passages(folder, arguments.tokens)
    model = ModelConfig.from_folder(folder, max_model_len=2 * _PASSAGE, runner="generate")
    small = EngineConfig(model, num_threads=arguments.num_threads, num_gpu_blocks_override=64)
    stored, rounded = (losses(replace(small, quantization=kind), prompts) for kind in (None, "int8"))
    differences = [after - before for before, after in zip(stored, rounded, strict=True)]
    ratio, error = math.exp(statistics.fmean(differences)), statistics.stdev(differences) / math.sqrt(len(differences))
    print(f"int8 changes it by {ratio - 1:+.2%}, with a standard error of {error:.2%}, over {len(differences)} tokens")
    if ratio > _MOST_RATIO:
        raise SystemExit(f"That is more than {_MOST_RATIO - 1:.0%}.")


if __name__ == "__main__":
    main()
