"""A quantized checkpoint in a running fleet."""

import shutil

import pytest

from tests.e2e.test_failover import LONG, Streams, with_workers
from tests.support.models import save_tiny_llama
from tests.support.quantized import SHAPE, compressed_tensors


@pytest.fixture
def w4a16(tmp_path, quick_model):
    save_tiny_llama(source := tmp_path / "source", vocab_size=49152, max_position_embeddings=8192, **SHAPE)
    compressed_tensors.write(source, folder := tmp_path / "w4a16", compressed_tensors.FORMATS["w4a16"])
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copy(quick_model / name, folder)
    return folder


def test_replies_outlive_their_worker_with_the_same_bits(start, gateway, w4a16):
    flags = "--served-model-name", "tide", "--num-gpu-blocks-override", 256
    workers = [start("worker", w4a16, *flags, *naming) for naming in ((), ("-q", "compressed-tensors"))]
    front = with_workers(gateway([start("render", w4a16, *flags[:2])], workers), 2)
    bodies = [LONG | {"max_tokens": 300, "seed": seed, "logprobs": 1} for seed in range(4)]
    undisturbed = Streams(front, "/v1/completions", bodies).replies()
    streams = Streams(front, "/v1/completions", bodies).begun()
    workers[0].popen.kill()
    assert streams.replies() == undisturbed
    assert front.metric("tercet:resumed_sequences_total") > 0
    assert all("MB of compressed-tensors weights" in worker.log for worker in workers)
