"""Perplexity on Python's manual, of several models or quantizations, and of llama.cpp on the GGUF files among them.

All score the same tokens: as in llama-perplexity, the second half of each window. So the error of a ratio comes from
the tokens' differences, and is small.
"""

import argparse
import json
import math
import re
import shlex
import statistics
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from harness import post, row, serve

_WINDOW = 256


def manual() -> str:
    """Its paragraphs of prose, which it does not indent."""
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = (" ".join(text.split()) for text in paragraphs if text[:1].isupper() and len(text) > 150)
    return "\n\n".join(dict.fromkeys(prose))


def losses(model: str, flags: list[str], num_windows: int) -> list[float]:
    """For a tokenizer that adds no token at the start, since llama-perplexity would put one into each window."""
    found = []
    with serve(model, ["--max-model-len", str(2 * _WINDOW), *flags]) as url:
        token_ids = json.loads(post(f"{url}/tokenize", {"prompt": manual()}))["tokens"]
        for start in range(0, len(token_ids) - _WINDOW, _WINDOW)[:num_windows]:
            body = {"prompt": token_ids[start : start + _WINDOW], "max_tokens": 0, "echo": True, "logprobs": 0}
            [choice] = json.loads(post(f"{url}/v1/completions", body))["choices"]
            found += [-logprob for logprob in choice["logprobs"]["token_logprobs"][_WINDOW // 2 + 1 :]]
    return found


def llama_cpp_perplexity(programs: Path, file: str, num_windows: int) -> float:
    with tempfile.NamedTemporaryFile("w") as text:
        print(manual(), file=text, flush=True)
        flags = ["-m", file, "-f", text.name, "-c", str(_WINDOW), "--chunks", str(num_windows), "--no-escape"]
        output = subprocess.check_output([programs / "llama-perplexity", *flags], stderr=subprocess.STDOUT, text=True)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", output)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="in quotes with any flags for `tercet serve`")
    parser.add_argument("--windows", type=int, default=32, help=f"of {_WINDOW} tokens each (32)")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="where llama-perplexity is")
    arguments, first = parser.parse_args(), list[float]()
    print(row(["perplexity", "against first", "standard error", "llama.cpp", "against that"]))
    for words in arguments.models:
        model, *flags = shlex.split(words)
        own = losses(model, flags, arguments.windows)
        first = first or own
        differences = [after - before for before, after in zip(first, own, strict=True)]
        perplexity, error = math.exp(statistics.fmean(own)), statistics.stdev(differences) / math.sqrt(len(own))
        cells = [f"{perplexity:.3f}", f"{math.expm1(statistics.fmean(differences)):+.2%}", f"{error:.2%}", "", ""]
        if arguments.llama_cpp and model.endswith(".gguf"):
            peer = llama_cpp_perplexity(arguments.llama_cpp, model, arguments.windows)
            cells[3:] = f"{peer:.3f}", f"{perplexity / peer - 1:+.2%}"
        print(row(cells), words, flush=True)


if __name__ == "__main__":
    main()
