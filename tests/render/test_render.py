import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.errors import InvalidRequest, StartupError, Unsupported
from tercet.model_files import ModelFiles
from tercet.settings import RenderSettings
from tercet.v1.render_pb2 import Conversation, PromptLimits
from tercet_gateway.output.vocabulary import Vocabulary
from tercet_render import defaults
from tercet_render.formats.jinja import JinjaFormat
from tercet_render.tokenizer import Tokenizer
from tests.support.models import prose
from tests.support.tokenizers import save_sentencepiece_style

PARTS = [{"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]


@pytest.fixture(scope="module")
def tokenizer(chat_folder):
    return Tokenizer(chat_folder)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def pair(request, tokenizer, tmp_path_factory):
    if request.param == "sentencepiece":
        save_sentencepiece_style(folder := tmp_path_factory.mktemp("tokenizer"))
        tokenizer = Tokenizer(folder)
    return tokenizer, Vocabulary(tokenizer.vocabulary(len(tokenizer.hf) + 3))


@given(st.text() | st.builds(prose, st.just(1), st.integers()))
def test_joined_token_bytes_are_the_tokenizers_own_decoding(pair, text):
    tokenizer, vocabulary = pair
    token_ids = tokenizer.encode(text)
    assert vocabulary.decode(token_ids) == tokenizer.hf.decode(token_ids)


def test_every_token_reads_as_it_does_in_the_middle_of_a_text(pair):
    tokenizer, vocabulary = pair
    start, count = tokenizer.encode("The"), len(tokenizer.hf)
    assert [vocabulary.decode([*start, n]) for n in range(count)] == [
        tokenizer.hf.decode([*start, n]) for n in range(count)
    ]
    assert vocabulary.token_bytes[count:] == [b""] * 3
    assert tokenizer.hf.eos_token_id in vocabulary.special_ids


@pytest.mark.parametrize("keep_start", [True, False])
def test_clipping_a_long_text_does_not_change_what_truncation_keeps(tokenizer, keep_start):
    text, kept = prose(2000), slice(50) if keep_start else slice(-50, None)
    clipped = tokenizer.clip(text, PromptLimits(context_len=100, keep_tokens=50, keep_start=keep_start), "prompt")
    assert len(clipped) < len(text) / 2
    assert tokenizer.encode(clipped)[kept] == tokenizer.encode(text)[kept]


def render(tokenizer, messages=PARTS, variables=None, **flags):
    conversation = Conversation(
        messages_json=json.dumps(messages).encode(), variables_json=json.dumps(variables or {}).encode()
    )
    chat_format = JinjaFormat(tokenizer, RenderSettings(model="m", **flags))
    return tokenizer.hf.decode(
        chat_format.encode(conversation, PromptLimits(context_len=1000), add_special_tokens=False)
    )


@pytest.mark.parametrize(
    ("template", "content_format", "expected"),
    [
        ("{{ messages[0].role }} {{ messages[0].content }}", "auto", "system a\nb"),
        ("{# developer #}{{ messages[0].role }}", "auto", "developer"),
        ("{% for part in messages[0]['content'] %}({{ part.text }}){% endfor %}", "auto", "(a)(b)"),
        ("{{ messages[0].content | length }}", "openai", "2"),
        ("{% for c in messages[0].content %}.{% endfor %}", "string", "..."),
        ("{% generation %}x{% endgeneration %}", "auto", "x"),
    ],
)
def test_what_a_template_sees(tokenizer, template, content_format, expected):
    assert render(tokenizer, chat_template=template, chat_template_content_format=content_format) == expected


def test_a_template_file_reads_alike_with_a_bom_and_crlf(tokenizer, tmp_path):
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbfone\r\n{{ 2 }}\r\n")
    assert render(tokenizer, chat_template=str(tmp_path / "t.jinja")) == "one\n2"


def test_a_requests_variables_win_over_the_defaults(tokenizer):
    flags = {"chat_template": "{{ a }}{{ b }}", "default_chat_template_kwargs": {"a": 1, "b": 2}}
    assert render(tokenizer, variables={"b": 3}, **flags) == "13"


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "return_tensors"])
def test_a_variable_cannot_be_an_option(tokenizer, name):
    with pytest.raises(InvalidRequest, match=name):
        render(tokenizer, variables={name: "{{ 1 }}"})


def test_template_faults(tokenizer, monkeypatch):
    with pytest.raises(InvalidRequest, match="roles must alternate"):
        render(tokenizer, chat_template="{{ raise_exception('roles must alternate') }}")
    with pytest.raises(StartupError, match="Line 2"):
        render(tokenizer, chat_template="fine\n{% if %}")
    with pytest.raises(StartupError, match="--chat-template"):
        render(tokenizer, chat_template="absent.jinja")
    monkeypatch.setattr(tokenizer.hf, "chat_template", None)
    with pytest.raises(Unsupported):
        render(tokenizer)


def test_generation_config(tmp_path):
    (tmp_path / "config.json").write_text('{"vocab_size": 10, "max_position_embeddings": 8}')
    (tmp_path / "generation_config.json").write_text(
        '{"temperature": 0.6, "top_k": 0, "eos_token_id": [7, 8], "do_sample": true}'
    )

    def read(**flags):
        settings = RenderSettings(model=str(tmp_path), **flags)
        files = ModelFiles.fetch(settings, weights=False)
        assert defaults.eos_token_ids(files, 2) == [2, 7, 8]
        return {field.name: value for field, value in defaults.sampling_defaults(files, settings).ListFields()}

    assert read() == read(generation_config=str(tmp_path)) == {"temperature": 0.6, "top_k": 0}
    assert read(generation_config="vllm", override_generation_config={"top_p": 0.5}) == {"top_p": 0.5}
    for override in ({"top_p": 2}, {"num_beams": 2}):
        with pytest.raises(StartupError, match=min(override)):
            read(override_generation_config=override)


def test_a_tokenizers_own_code_runs_only_when_trusted(tmp_path):
    save_sentencepiece_style(tmp_path)
    (tmp_path / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\nclass Own(PreTrainedTokenizerFast): pass\n"
    )
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match="--trust-remote-code"):
        Tokenizer(tmp_path)
    assert type(Tokenizer(tmp_path, trust_remote_code=True).hf).__name__ == "Own"
