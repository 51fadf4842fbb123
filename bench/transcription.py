"""Whisper beside faster-whisper, on one clip and on eight at once.

Tercet is timed through HTTP, and the peer as a library. Both decode the files, use every core, are told the language,
and choose greedily without timestamps. The peer's figure is the best of its three ways to take several clips.
--peer-python is an interpreter that has faster-whisper, and transformers and torch to convert the model with.
"""

import argparse
import contextlib
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_CLIPS, _SECONDS, _RUNS = 8, 28, 3


def median_seconds(job: Callable[[], list[str]]) -> tuple[float, int]:
    """With the number of words, which shows that both did the same work."""
    words, times = sum(len(text.split()) for text in job()), []
    for _ in range(_RUNS):
        started = time.perf_counter()
        job()
        times.append(time.perf_counter() - started)
    return statistics.median(times), words


def at_once(transcribe: Callable[[Path], str], clips: list[Path]) -> list[str]:
    with ThreadPoolExecutor(len(clips)) as threads:
        return list(threads.map(transcribe, clips))


def measure_peer(model: str, folder: Path, precision: str) -> dict[str, tuple[float, int]]:
    import ctranslate2
    import faster_whisper
    import numpy as np

    converted, clips = str(folder / "converted"), sorted(folder.glob("*.wav"))
    ctranslate2.converters.TransformersConverter(model, copy_files=["tokenizer.json"]).convert(converted)
    options = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}
    cores = len(os.sched_getaffinity(0))
    together, apart = (
        faster_whisper.WhisperModel(converted, "cpu", 0, precision, cores // workers, workers) for workers in (1, cores)
    )

    def text(own: faster_whisper.WhisperModel, clip: Path) -> str:
        return "".join(segment.text for segment in own.transcribe(str(clip), **options)[0])

    def batched() -> list[str]:
        samples = np.concatenate([faster_whisper.decode_audio(str(clip)) for clip in clips])
        spans = [{"start": number * _SECONDS, "end": (number + 1) * _SECONDS} for number in range(len(clips))]
        pipeline = faster_whisper.BatchedInferencePipeline(together)
        return [
            one.text for one in pipeline.transcribe(samples, clip_timestamps=spans, batch_size=_CLIPS, **options)[0]
        ]

    return {
        "one": median_seconds(lambda: [text(together, clips[0])]),
        "eight, in turn": median_seconds(lambda: [text(together, clip) for clip in clips]),
        "eight, a worker a core": median_seconds(lambda: at_once(lambda clip: text(apart, clip), clips)),
        "eight, batched": median_seconds(batched),
    }


def measure_tercet(url: str, clips: list[Path]) -> list[tuple[float, int]]:
    import httpx

    def text(clip: Path) -> str:
        form = {"language": "en", "cache_salt": secrets.token_hex(8)}  # so that no window is cached
        reply = client.post("/v1/audio/transcriptions", data=form, files={"file": clip.read_bytes()})
        return str(reply.raise_for_status().json()["text"])

    with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
        return [median_seconds(lambda: [text(clips[0])]), median_seconds(lambda: at_once(text, clips))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--peer-python")
    parser.add_argument("--precision", choices=["float32", "int8"], default="float32")
    parser.add_argument("--as-peer", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_peer:
        print(json.dumps(measure_peer(arguments.model, arguments.as_peer, arguments.precision)))
        return

    sys.path.insert(0, str(Path(__file__).parents[1]))
    import harness
    from tests.support import recordings

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        clips = [folder / f"{number}.wav" for number in range(_CLIPS)]
        for number, clip in enumerate(clips):
            samples = recordings.speak(recordings.story(12, number))[: _SECONDS * recordings.RATE]
            clip.write_bytes(recordings.audio_file(samples, codec="pcm_s16le"))
        flags = ["-q", "int8"] if arguments.precision == "int8" else ["--dtype", "float32"]
        with harness.serve(arguments.model, flags) as url:
            one, eight = measure_tercet(url, clips)
        print(f"Tercet: one {one[0]:.2f} s ({one[1]} words); eight {eight[0]:.2f} s ({eight[1]} words)")
        if arguments.peer_python:
            command = [arguments.peer_python, __file__, arguments.model, f"--as-peer={folder}"]
            output = subprocess.check_output([*command, f"--precision={arguments.precision}"])
            for name, (seconds, words) in json.loads(output.splitlines()[-1]).items():
                ratio = seconds / (one if name == "one" else eight)[0]
                print(f"faster-whisper, {name}: {seconds:.2f} s ({words} words); Tercet is {ratio:.2f} times as fast")


if __name__ == "__main__":
    main()
