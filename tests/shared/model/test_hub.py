"""Fetching from a stand-in hub: with and without a listing, and when it is unwell."""

import json
import shutil
import urllib.parse
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id
from hypothesis import given
from hypothesis import strategies as st

from tercet.model import checkpoint
from tercet.model.fetch import fetch_draft, fetch_folder, fetch_lora_modules, fetch_model
from tercet.model.hub import remote
from tercet.model.hub.snapshot import Repository, is_name
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import WorkerSettings
from tests.support.adapters import save_adapter
from tests.support.hub import SILENCE, mirror_of
from tests.support.models import save_tiny_llama
from tests.support.tokenizers import save_sentencepiece_style

NAME = "acme/tiny"
LISTINGS = [None, "tree", "siblings"]
MODULES = [
    {"type": f"sentence_transformers.models.{kind}", "path": path}
    for kind, path in [("Transformer", ""), ("Pooling", "pool"), ("Dense", "2_Dense"), ("Normalize", "3_Normalize")]
]
NEEDED = {
    "additional_chat_templates/tool_use.jinja": "{{ tools }}",
    "preprocessor_config.json": "{}",
    "modeling_tide.py": "from .layers import Layer\nVOCABULARY = 'tide.tiktoken'",
    "layers.py": "from .modeling_tide import Tide",
    "tide.tiktoken": "AA== 0",
    "modules.json": json.dumps(MODULES),
    "sentence_bert_config.json": "{}",
    "pool/config.json": "{}",
    "2_Dense/config.json": "{}",
    "2_Dense/model.safetensors": "dense",
}
NEEDLESS = ["consolidated.safetensors", "model.fp16.safetensors", "onnx/config.json", "original/tokenizer.model"]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    base = save_tiny_llama(folder / "plain", shard="100KB", vocab_size=len(save_sentencepiece_style(folder / "plain")))
    save_adapter(base, folder / "adapter", 0)
    shutil.copy(folder / "plain/config.json", folder / "adapter")  # as some trainers leave it
    save_sentencepiece_style(folder / "tokenizer")
    shutil.copytree(folder / "plain", folder / "tiny")
    config = checkpoint.read_config(folder / "plain", {"auto_map": {"AutoModel": "modeling_tide.Tide"}})
    write(folder / "tiny", NEEDED | dict.fromkeys(NEEDLESS, "{}") | {"config.json": json.dumps(config)})
    return {f"acme/{path.name}": path for path in folder.iterdir()}


@pytest.fixture
def mirror(published, monkeypatch, tmp_path):
    with mirror_of(dict(published), monkeypatch, tmp_path / "cache") as served:
        yield served


def impatient(monkeypatch):
    monkeypatch.setattr(remote, "_WAIT_WITH_A_COPY_S", 0.2)
    monkeypatch.setattr(remote, "_FIRST_WAIT_S", 0.2)


@pytest.mark.parametrize(("listing", "absent"), [(None, 403), *((listing, 404) for listing in LISTINGS)])
def test_all_that_a_model_needs_is_fetched_and_no_more(mirror, listing, absent):
    mirror.listing, mirror.absent = listing, absent
    needed = {name: data for name, data in files_of(mirror.folders[NAME]).items() if name not in NEEDLESS}
    assert sum(name.startswith("model-") for name in needed) > 2
    assert not [name for name in files_of(fetch_folder(NAME)) if "safetensors" in name and "index" not in name]
    assert files_of(fetch_folder(NAME, weights=True)) == needed


@pytest.mark.parametrize("listing", LISTINGS[1:])
def test_a_listing_finds_a_template_of_any_name(mirror, listing, tmp_path):
    mirror.listing, mirror.folders[NAME] = listing, shutil.copytree(mirror.folders[NAME], tmp_path / "more")
    write(tmp_path / "more", {"additional_chat_templates/harbour.jinja": "x"})
    assert (fetch_folder(NAME) / "additional_chat_templates/harbour.jinja").exists()


def test_a_file_that_is_listed_and_not_given_stops_start_up(mirror):
    mirror.listing, mirror.fault, mirror.fault_on = "siblings", 404, "generation_config.json"
    with pytest.raises(StartupError, match=r"does not give its generation_config\.json"):
        fetch_folder(NAME)


def test_weights_in_another_format_are_not_blamed_on_the_name(mirror, tmp_path):
    without_weights = shutil.ignore_patterns("model*")
    mirror.folders[NAME] = shutil.copytree(mirror.folders["acme/plain"], tmp_path / "old", ignore=without_weights)
    write(tmp_path / "old", {"pytorch_model.bin": "weights"})
    with pytest.raises(StartupError, match=r"its model\.safetensors; give a checkpoint in that format"):
        fetch_folder(NAME, weights=True)


def test_a_tokenizer_a_draft_and_an_adapter_come_from_a_mirror_too(mirror):
    settings = WorkerSettings(
        model="acme/plain",
        revision="refs/pr/1",
        tokenizer="acme/tokenizer",
        lora_modules=["sql=acme/adapter"],
        speculative_config={"model": "acme/plain", "num_speculative_tokens": 2},
    )
    files = fetch_model(settings, weights=True)
    assert f"HEAD /acme/plain/resolve/{urllib.parse.quote('refs/pr/1', safe='')}/config.json" in mirror.requests
    assert files_of(files.tokenizer_folder) == files_of(mirror.folders["acme/tokenizer"])
    assert files_of(fetch_draft(settings)[1]) == files_of(mirror.folders["acme/plain"])
    [adapter] = fetch_lora_modules(settings)
    assert set(files_of(adapter.folder)) == {checkpoint.ADAPTER_CONFIG, checkpoint.ADAPTER_WEIGHTS}


def test_a_tokenizer_of_the_models_own_name_has_its_revision(mirror):
    fetch_model(WorkerSettings(model="acme/plain", revision="v2", tokenizer="acme/plain"), weights=False)
    assert not [request for request in mirror.requests if "/main" in request]


@pytest.mark.parametrize("fault", [429, 503, 401, SILENCE])
@pytest.mark.parametrize("listing", [None, "siblings"])
def test_a_whole_copy_serves_when_the_hub_is_unwell(mirror, monkeypatch, caplog, listing, fault):
    mirror.listing = listing
    folder = fetch_folder(NAME, weights=True)
    mirror.fault = fault
    if fault == SILENCE:
        impatient(monkeypatch)
    assert fetch_folder(NAME, weights=True) == folder
    assert f"of {NAME}, as the hub {'does not answer' if fault == SILENCE else f'answers {fault}'}" in caplog.text


@pytest.mark.parametrize(("fault", "said"), [(429, "answers 429"), (502, "answers 502"), (SILENCE, "does not answer")])
def test_with_no_copy_the_hub_is_named(mirror, monkeypatch, fault, said):
    mirror.fault = fault
    if fault == SILENCE:
        impatient(monkeypatch)
    with pytest.raises(StartupError, match=f"^Cannot fetch {NAME}: the hub {said}.*the cache has no copy; try later"):
        fetch_folder(NAME)


@pytest.mark.parametrize("filled_by", [None, "siblings", "snapshot_download"])
def test_a_partial_copy_does_not_pass_for_whole(mirror, filled_by):
    if filled_by == "snapshot_download":
        mirror.listing = "tree"
        folder = Path(huggingface_hub.snapshot_download(NAME))
    else:
        mirror.listing = filled_by
        folder = fetch_folder(NAME, weights=True)
    mirror.fault = 429
    assert fetch_folder(NAME, weights=True) == folder
    shard = max(folder.glob("model-*")).name
    for name in (shard, "generation_config.json", "tokenizer_config.json", "modules.json", "2_Dense/model.safetensors"):
        (folder / name).rename(folder / "aside")
        with pytest.raises(StartupError, match=f"the hub answers 429 .* cached copy lacks {name};"):
            fetch_folder(NAME, weights=True)
        (folder / "aside").rename(folder / name)


def test_a_copy_without_weights_is_whole_only_for_render(mirror, monkeypatch):
    folder = fetch_folder(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_folder(NAME) == folder
    with pytest.raises(StartupError, match=r"HF_HUB_OFFLINE.* lacks model\.safetensors"):
        fetch_folder(NAME, weights=True)


def test_what_another_program_cached_serves_if_it_has_a_tokenizer(mirror):
    settings = WorkerSettings(model=(name := "acme/plain"))
    huggingface_hub.hf_hub_download(name, "config.json")
    mirror.fault = 429
    with pytest.raises(StartupError, match=r"answers 429 .* lacks tokenizer\.json"):
        fetch_model(settings, weights=False)
    mirror.fault = None
    folder = Path(huggingface_hub.hf_hub_download(name, "tokenizer.json")).parent
    mirror.fault = 429
    assert fetch_model(settings, weights=False).folder == folder


def test_a_listed_vocabulary_is_needed_only_without_a_tokenizer_json(mirror, monkeypatch, tmp_path):
    mirror.listing = "tree"
    for name in ("acme/fast", "acme/slow"):
        mirror.folders[name] = shutil.copytree(mirror.folders["acme/plain"], tmp_path / name.replace("/", "-"))
        write(mirror.folders[name], {"sentencepiece.bpe.model": "pieces"})
    (mirror.folders["acme/slow"] / "tokenizer.json").unlink()
    fast, _ = (huggingface_hub.snapshot_download(f"acme/{n}", ignore_patterns="*.model") for n in ("fast", "slow"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_folder("acme/fast", weights=True) == Path(fast)
    with pytest.raises(StartupError, match=r"lacks sentencepiece\.bpe\.model"):
        fetch_folder("acme/slow", weights=True)


def test_a_new_commit_takes_over_only_once_it_is_whole(mirror, monkeypatch):
    old = fetch_folder(NAME, weights=True)
    mirror.commit, mirror.fault, mirror.fault_on = "2" * 40, 403, "model-00002"
    assert fetch_folder(NAME, weights=True) == old
    with monkeypatch.context() as briefly:
        impatient(briefly)
        mirror.fault = SILENCE
        assert fetch_folder(NAME, weights=True) == old
    mirror.fault, mirror.fault_on = 500, ""
    assert fetch_folder(NAME, weights=True) == old
    mirror.fault = None
    assert fetch_folder(NAME, weights=True).name == "2" * 40


def test_a_cached_commit_needs_no_hub(mirror):
    folder = fetch_folder(NAME, weights=True)
    mirror.requests.clear()
    assert (fetch_folder(NAME, revision=folder.name, weights=True), mirror.requests) == (folder, [])


def test_an_unknown_name_and_a_cache_that_cannot_be_written_are_told_apart(mirror, tmp_path):
    with pytest.raises(StartupError, match="neither a folder"):
        fetch_folder("")
    with pytest.raises(StartupError, match="check the name"):
        fetch_folder("acme/absent")
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="cannot be written"):
        fetch_folder(NAME, download_dir=tmp_path / "file")


@given(st.lists(st.sampled_from(["a", "B1", "_", "-", ".", "/", ".git", "é", " ", "\n", "x" * 95]), max_size=6))
def test_names_and_their_folders_are_those_of_the_hubs_client(parts):
    try:
        validate_repo_id(name := "".join(parts))
    except ValueError:
        assert not is_name(name)
    else:
        assert is_name(name)
        assert Repository(name, Path()).folder == Path(repo_folder_name(repo_id=name, repo_type="model"))
