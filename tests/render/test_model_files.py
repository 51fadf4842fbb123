"""The JSON files of a model's folder, which people edit by hand."""

import json
import shutil

import pytest

from tercet.model.fetch import fetch_model
from tercet.runtime.errors import StartupError
from tercet.runtime.settings import RenderSettings
from tercet.v1 import render_pb2 as pb
from tercet_render.renderer import Renderer
from tests.render.chats import LIMITS, user
from tests.support.tokenizers import save_config, save_sentencepiece_style

EDITED = ("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")


@pytest.fixture
def folder(tmp_path):
    save_config(tmp_path, len(save_sentencepiece_style(tmp_path)), [2])
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7, "temperature": 0.5}')
    (tmp_path / "special_tokens_map.json").write_text('{"bos_token": "<s>"}')
    return tmp_path


def served(folder):
    settings = RenderSettings(model=str(folder))
    renderer = Renderer(files := fetch_model(settings, weights=False), settings)
    request = pb.EncodeRequest(
        tokenizer_fingerprint=files.tokenizer_fingerprint,
        inputs=[pb.Input(messages_json=json.dumps([user("Hi")]).encode())],
        limits=LIMITS,
    )
    return renderer.description, renderer.encode(request), renderer.tokenizer.info()


def test_crlf_changes_nothing_and_a_bom_is_read_or_named(folder):
    before = served(folder)
    for path in map(folder.joinpath, EDITED):
        encoding = "utf-8-sig" if path.name == "generation_config.json" else "utf-8"
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert served(folder) == before
    assert before[0].defaults.temperature == 0.5
    (path := folder / "tokenizer_config.json").write_text(path.read_text(), "utf-8-sig")
    with pytest.raises(StartupError, match=f"{path}; save it without a byte-order mark"):
        served(folder)


def test_the_prompt_fingerprint_follows_content_and_not_paths(folder, tmp_path_factory):
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("copy") / "model")
    before = served(folder)[0].prompt_fingerprint
    assert served(copy)[0].prompt_fingerprint == before
    (copy / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert served(copy)[0].prompt_fingerprint != before


@pytest.mark.parametrize("name", EDITED)
@pytest.mark.parametrize(
    ("content", "said"),
    [
        (
            b'\xef\xbb\xbf{\r\n"a": 1,\r\n"b": True\r\n}',
            ", line 3: this is not valid JSON (Expecting value at column 6).",
        ),
        (b'\xef\xbb\xbf{\r\n"a": "\xe9"\r\n}', ", line 2: this is not UTF-8."),
        (b"[" * 100_000, " is nested too deeply"),
    ],
    ids=["syntax", "encoding", "depth"],
)
def test_a_mistake_names_its_file_and_line(folder, name, content, said):
    (folder / name).write_bytes(content)
    with pytest.raises(StartupError) as caught:
        served(folder)
    assert str(caught.value).startswith(f"{folder / name}{said}")
