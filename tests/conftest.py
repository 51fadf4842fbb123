import contextlib
import gc
import os

if "PYTEST_XDIST_WORKER" in os.environ:
    # The other files have the other cores, and threads that wait for a core waste it. Tests of threads name a number.
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

from tercet.model.fetch import fetch_folder
from tercet_worker.executor.heap import reusing_freed_memory
from tests.support.models import CHAT_MODEL

gc.set_threshold(50_000, 20, 20)  # by default it goes through all the libraries' objects again and again

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before any kernel is defined
    with contextlib.suppress(ModuleNotFoundError):  # Triton is for Linux only
        from tests.support import triton_interpreter

        triton_interpreter.speed_up()

with contextlib.suppress(ImportError):  # `make gpu-check` runs without it
    from hypothesis import settings

    # Seeded, so that a failure here is a failure everywhere.
    settings.register_profile("tercet", derandomize=True, deadline=None, database=None, max_examples=300)
    settings.load_profile("tercet")


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """`tercet serve` keeps usage there. A `Process` has a folder of its own besides."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.delenv("TERCET_USAGE_FILE", raising=False)
        yield


@pytest.fixture(scope="module", autouse=True)
def reused_memory():
    """Fresh pages are slow. Once a test has made a media loader, glibc would map new ones for each large tensor."""
    with reusing_freed_memory():
        yield


@pytest.fixture(scope="session")
def chat_folder():
    return fetch_folder(CHAT_MODEL, weights=True)


@pytest.fixture(scope="session")
def hf_tokenizer(chat_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(chat_folder)


@pytest.fixture(scope="session")
def hf_model(chat_folder):
    """The independent reference: transformers in float32."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(chat_folder, dtype=torch.float32).requires_grad_(False)


@pytest.fixture
def redis(tmp_path):
    from tests.support.processes import Redis

    with Redis(tmp_path) as server:
        yield server


_SLOWEST = {
    *("instruction_sets", "compile", "operations", "accuracy", "families", "media_families", "formats", "video"),
    *("triton_engine", "triton_quantized", "cluster"),
}


def pytest_collection_modifyitems(items):
    """e2e/ runs in one piece, so that its shared servers start once and then stop: even idle, they cost time.
    The slow files come next, since one that started last would run alone."""
    items.sort(key=lambda item: ("e2e" not in item.path.parts, item.path.stem.removeprefix("test_") not in _SLOWEST))


def pytest_collection_finish():
    gc.freeze()  # what the imports made lives until the end
