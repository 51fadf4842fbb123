"""A GGUF file under Tercet and under llama.cpp, in turns; and Tercet's start and memory with it.

The workloads are short, since they are meant for a billion weights on a few cores.
"""

import argparse
import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from harness import post, row, serve, spare_port
from tercet.cli.bench import main as bench
from tercet.runtime import resources

_WORKLOADS = (
    "--concurrency 1 --requests 1 --prompt-tokens 16 --output-tokens 64",
    "--concurrency 8 --requests 8 --prompt-tokens 16 --output-tokens 32",
    "--concurrency 1 --requests 1 --prompt-tokens 384 --output-tokens 1",
)
_CONTEXT = ["--max-model-len", "512"]
_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


def children_mib() -> float:
    """The resident memory of every process under this one. Pages that they share count once for each."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 2**20


def start_and_memory(file: Path, flags: list[str]) -> tuple[float, float, float]:
    """Seconds to the first token; and MiB beyond the file, then and at the peak."""
    samples, stop = [0.0], threading.Event()

    def sample() -> None:
        while not stop.wait(0.1):
            samples.append(children_mib())

    threading.Thread(target=sample, daemon=True).start()
    started, file_mib = time.perf_counter(), file.stat().st_size / 2**20
    with serve(str(file), flags) as url:
        post(f"{url}/v1/chat/completions", _CHAT)
        start_s = time.perf_counter() - started
        stop.set()
        post(f"{url}/v1/completions", {"prompt": list(range(1000, 1500)), "max_tokens": 8, "ignore_eos": True})
        return start_s, children_mib() - file_mib, max(samples) - file_mib


@contextlib.contextmanager
def llama_server(programs: Path, file: Path) -> Iterator[str]:
    flags = f"-t {resources.cores()} -np 8 -c 4096 --port {(port := spare_port())}".split()
    command = [str(programs / "llama-server"), "-m", str(file), *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    post(f"http://127.0.0.1:{port}/v1/chat/completions", _CHAT)
                    break
                time.sleep(0.5)
            else:
                sys.exit(f"llama-server did not start: {' '.join(command)}")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `tercet serve`.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="FOLDER", help="where llama-server is")
    parser.add_argument("--model", help="what Tercet serves, if not the file; add -q int4, say")
    parser.add_argument("--rounds", default="3")
    arguments, flags = parser.parse_known_args()
    model = arguments.model or str(arguments.file)
    with serve(model, _CONTEXT + flags) as url, llama_server(arguments.llama_cpp, arguments.file) as peer:
        for workload in _WORKLOADS:
            if status := bench.run([url, "--peer", peer, "--rounds", arguments.rounds, *workload.split()]):
                sys.exit(status)
    if arguments.model:
        return
    print(row(["start, s", "MiB over file", "at the peak"]))
    print(row([f"{figure:.1f}" for figure in start_and_memory(arguments.file, _CONTEXT + flags)]))


if __name__ == "__main__":
    main()
