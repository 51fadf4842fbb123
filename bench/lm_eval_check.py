"""Check that lm-eval scores a model the same through Tercet as through transformers in float32.

Three tasks, cut from Python's manual, make one of lm-eval's kinds of request each. It needs `lm-eval` on PATH:
`pip install 'lm-eval[api,hf]'`, in an environment of its own.
"""

import argparse
import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from harness import serve

_CONTEXT_WORDS, _PASSAGE_WORDS = 20, 50
_PERPLEXITY_TOLERANCE = 1e-3  # relative; the cache is 16-bit, and transformers' is not
_TASKS: dict[str, dict[str, Any]] = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "next_word": {
        "output_type": "generate_until",
        "doc_to_text": "context",
        "doc_to_target": "word",
        "generation_kwargs": {
            "until": [".", "\n", "of th"],
            "max_gen_toks": 24,
            "do_sample": False,
        },  # one ends mid-token
        "filter_list": [
            {"name": "word", "filter": [{"function": "regex", "regex_pattern": r"\w+"}, {"function": "take_first"}]}
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
    "passage": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "passage",
        "metric_list": [{"metric": "word_perplexity"}],
    },
}
_CLIENTS = {  # the options of `local-completions`, and the prompts in a request
    "local tokenizer": ("tokenizer_backend=huggingface", 1),
    "batched": ("tokenizer_backend=huggingface,num_concurrent=4", 8),
    "remote tokenizer": ("tokenizer_backend=remote", 1),
}


class Run(NamedTuple):
    scores: dict[str, float]
    choices: list[list[float]]  # the log-likelihood of each item's each choice
    texts: list[str]
    passages: list[float]

    @property
    def picks(self) -> list[int]:
        return [choices.index(max(choices)) for choices in self.choices]


def items(count: int) -> list[dict[str, Any]]:
    """Each is a paragraph's start, its next word, and its next two words among those of three other paragraphs."""
    paragraphs = (
        text.split() for _, topic in sorted(topics.items()) for text in topic.split("\n\n") if text[:1].isupper()
    )
    long = dict.fromkeys(tuple(words[:_PASSAGE_WORDS]) for words in paragraphs if len(words) >= _PASSAGE_WORDS)
    usable = [words for words in long if words[_CONTEXT_WORDS].isalpha()]
    if not 4 <= count <= len(usable):
        sys.exit(f"--items must be from 4 to {len(usable)}.")
    chosen = random.Random(0).sample(usable, count)
    endings = [" ".join(words[_CONTEXT_WORDS:][:2]) for words in chosen]
    return [
        {
            "context": " ".join(words[:_CONTEXT_WORDS]),
            "word": words[_CONTEXT_WORDS],
            "choices": [endings[(number - number % 4 + place) % count] for place in range(4)],
            "answer": number % 4,
            "passage": " ".join(words),
        }
        for number, words in enumerate(chosen)
    ]


def write_tasks(folder: Path, count: int) -> None:
    data = folder / "items.jsonl"
    data.write_text("".join(json.dumps(item) + "\n" for item in items(count)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    for name, task in _TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **source, **task}))


def evaluate(folder: Path, backend: str, options: str, batch_size: int) -> Run:
    output = Path(tempfile.mkdtemp(dir=folder))
    tasks = ",".join(str(folder / f"{name}.yaml") for name in _TASKS)
    command = ["lm-eval", "run", "--model", backend, "--model_args", options, "--batch_size", str(batch_size)]
    command += ["--device", "cpu", "--tasks", tasks, "--log_samples", "--output_path", str(output)]
    environment = os.environ | {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\nlm-eval failed with {backend} and {options}.")

    def replies(task: str) -> list[list[Any]]:
        [path] = output.rglob(f"samples_{task}_*.jsonl")
        with path.open(encoding="utf-8") as lines:
            samples = sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])
        return [[reply for [reply] in sample["resps"]] for sample in samples]

    [summary] = output.rglob("results_*.json")
    results = json.loads(summary.read_text(encoding="utf-8"))["results"]
    return Run(
        {
            key.partition(",")[0]: score
            for task in _TASKS
            for key, score in results[task].items()
            if "," in key and "_stderr" not in key  # a score's key is "metric,filter"
        },
        [[float(likelihood) for likelihood, _ in choices] for choices in replies("choice")],
        [text for [text] in replies("next_word")],
        [float(likelihood) for [likelihood] in replies("passage")],
    )


def show(name: str, run: Run) -> None:
    print(f"{name:17}", ", ".join(f"{metric} {score:.4f}" for metric, score in run.scores.items()), flush=True)


def agrees(run: Run, reference: Run) -> bool:
    """Only scores decide, since rounding can tip a near tie between two tokens and so change a text."""

    def same(ours: list[Any], theirs: list[Any]) -> str:
        return f"{sum(one == other for one, other in zip(ours, theirs, strict=True))} of {len(theirs)}"

    def gap(ours: list[float], theirs: list[float]) -> float:
        return max(abs(one - other) for one, other in zip(ours, theirs, strict=True))

    print(
        f"{'':17} the same: {same(run.picks, reference.picks)} choices and {same(run.texts, reference.texts)} texts; "
        f"largest log-likelihood gap: {max(map(gap, run.choices, reference.choices)):.2g} for a choice, "
        f"{gap(run.passages, reference.passages):.2g} for a passage",
        flush=True,
    )
    return all(
        math.isclose(run.scores[metric], score, rel_tol=_PERPLEXITY_TOLERANCE if "perplexity" in metric else 0)
        for metric, score in reference.scores.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Any other flag goes to `tercet serve`.", allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--items", type=int, default=48, help="in each task; 48 by default")
    arguments, flags = parser.parse_known_args()
    if not shutil.which("lm-eval"):
        sys.exit("lm-eval is not on PATH. Install 'lm-eval[api,hf]' in an environment of its own, and add its bin.")
    differing = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_tasks(folder, arguments.items)
        reference = evaluate(folder, "hf", f"pretrained={arguments.model},dtype=float32", 8)
        show("transformers", reference)
        with serve(arguments.model, ["--enable-tokenizer-info-endpoint", *flags]) as url:
            for name, (client, batch_size) in _CLIENTS.items():
                options = f"model={arguments.model},base_url={url}/v1/completions,{client}"
                run = evaluate(folder, "local-completions", options, batch_size)
                show(name, run)
                if not agrees(run, reference):
                    differing.append(name)
    if differing:
        sys.exit(f"The scores differ from transformers' with: {', '.join(differing)}.")


if __name__ == "__main__":
    main()
