"""GGUF repositories on a stand-in hub."""

import pytest
from huggingface_hub import constants

from tercet.model import checkpoint
from tercet.model.fetch import fetch_folder, fetch_model, hub_commit
from tercet.model.gguf.source import read_tensors
from tercet.model.hub import remote
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import RenderSettings
from tests.support.gguf_files import tiny, write
from tests.support.hub import mirror_of

NAME = "acme/tiny-GGUF"
SPLIT = [f"Q4_0/tiny-Q4_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder, (metadata, tensors) = tmp_path_factory.mktemp("published"), tiny()
    write(folder / "tiny-Q8_0.gguf", metadata, tensors, "Q8_0")
    write(folder / "Q4_0/tiny-Q4_0.gguf", metadata, tensors, "Q4_0", split_max_tensors=4)
    write(folder / "tiny-F32.gguf", metadata | {"llama.expert_used_count": 8}, tensors)
    write(folder / "mmproj-Q8_0.gguf", {"general.architecture": "clip"})
    (folder / "config.json").write_text('{"model_type": "llama"}')  # as some publishers add
    return folder


@pytest.fixture
def mirror(published, monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "_FIRST_READ_BYTES", 100)
    with mirror_of({NAME: published}, monkeypatch, tmp_path / "cache") as served:
        served.listing = "siblings"
        yield served


def downloaded(tmp_path):
    paths = tmp_path.glob("cache/*/snapshots/*/**/*.gguf")
    return sorted(path.as_posix().partition(f"{'1' * 40}/")[2] for path in paths)


@pytest.mark.parametrize(
    ("listing", "model", "files"),
    [
        ("siblings", ":q8_0", ["tiny-Q8_0.gguf"]),
        ("tree", ":Q4_0", SPLIT),
        (None, "/tiny-Q8_0.gguf", ["tiny-Q8_0.gguf"]),
        ("siblings", f"/{SPLIT[1]}", SPLIT),
    ],
)
def test_only_the_chosen_model_is_downloaded_and_then_serves_without_the_hub(
    mirror, monkeypatch, tmp_path, listing, model, files
):
    mirror.listing = listing
    folder = fetch_folder(NAME + model, weights=True)
    assert downloaded(tmp_path) == files
    assert len(read_tensors(folder)) == 11
    assert hub_commit(folder) == mirror.commit
    mirror.fault = 503
    assert fetch_folder(NAME + model, weights=True) == folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    mirror.requests.clear()
    assert fetch_folder(NAME + model, weights=True) == folder
    assert not mirror.requests


def test_render_reads_only_headers_and_has_the_workers_fingerprint(mirror, monkeypatch, tmp_path, published):
    settings = RenderSettings(model=f"{NAME}:Q4_0")
    render = fetch_model(settings, weights=False)
    assert downloaded(tmp_path) == []
    assert checkpoint.gguf_parts(render.folder)[0].stat().st_size < (published / SPLIT[0]).stat().st_size
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert fetch_model(settings, weights=False) == render
        with pytest.raises(StartupError, match=f"the cached copy lacks {SPLIT[0]}"):
            fetch_model(settings, weights=True)
    worker = fetch_model(settings, weights=True)
    assert (worker.tokenizer_fingerprint, worker.hf_config) == (render.tokenizer_fingerprint, render.hf_config)


@pytest.mark.parametrize(
    ("listing", "model", "said"),
    [
        ("siblings", NAME, f"give {NAME}:QUANT, where QUANT is one of F32, Q4_0, Q8_0"),
        ("siblings", f"{NAME}:Q5_K_M", "has no Q5_K_M; .* F32, Q4_0, Q8_0"),
        ("siblings", f"{NAME}/other.gguf", "does not give its other.gguf"),
        ("siblings", f"{NAME}:F32", "tiny-F32.gguf sets 'llama.expert_used_count'"),
        (None, f"{NAME}:Q8_0", f"list of files.* {NAME}/FILE.gguf"),
        ("siblings", "acme/absent:Q8_0", "check the name"),
    ],
)
def test_a_refusal_comes_before_any_weights_are_downloaded(mirror, tmp_path, listing, model, said):
    mirror.listing = listing
    with pytest.raises(StartupError, match=said):
        fetch_folder(model, weights=True)
    assert downloaded(tmp_path) == []


def test_a_hub_that_is_down_is_not_taken_for_one_that_lists_nothing(mirror):
    mirror.fault = 503
    with pytest.raises(StartupError, match="answers 503"):
        fetch_folder(f"{NAME}:Q8_0", weights=True)
