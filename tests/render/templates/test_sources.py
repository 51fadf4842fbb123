"""However a template comes in, it reads alike from any editor, and a mistake in it can be found."""

import codecs
import json
import re
import shutil
from typing import NamedTuple

import pytest
from transformers import AutoTokenizer

from tercet.runtime.errors import InvalidRequest, StartupError
from tests.render.chats import assistant, ids, jinja, load, user
from tests.support.tokenizers import save_config, save_sentencepiece_style

CHAT = [user("One\r\ntwo"), assistant("Three"), user("Four")]
TEMPLATE = """\
{{ bos_token }}Café
{% for m in messages %}
    {# a comment
       of two lines #}
[{{ m.role }}]{{ '
' }}{{ m.content }}
{% endfor %}
[assistant]
"""


class Way(NamedTuple):
    file: str
    key: str = ""  # what messages say after the line
    name: str = "default"


WAYS = {
    "flag": Way("own.jinja"),
    "json flag": Way("own.json", " of chat_template"),
    "default": Way("chat_template.jinja"),
    "named": Way("additional_chat_templates/rag.jinja", name="rag"),
    "legacy": Way("chat_template.json", " of chat_template"),
    "config": Way("tokenizer_config.json", " of chat_template"),
    "listed": Way("tokenizer_config.json", " of chat_template 'rag'", "rag"),
}


def windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    save_config(folder, len(save_sentencepiece_style(folder)), [2])
    (folder / "chat_template.jinja").unlink()
    return folder


@pytest.fixture
def folder(bare, tmp_path):
    return shutil.copytree(bare, tmp_path / "model")


@pytest.fixture(params=WAYS.values(), ids=WAYS)
def way(request):
    return request.param


def save(folder, way, template, saved=str, encoding="utf-8"):
    path, text = folder / way.file, template
    if way.key:
        held = saved(template) if way.name == "default" else [{"name": way.name, "template": saved(template)}]
        others = json.loads(path.read_bytes()) if path.exists() else {}
        others.pop("chat_template", None)
        text = json.dumps({"chat_template": held} | others, indent=1, ensure_ascii=False)
    path.parent.mkdir(exist_ok=True)
    content = saved(text).encode(encoding)
    path.write_bytes(content.removeprefix(codecs.BOM_UTF8) if path.name == "tokenizer_config.json" else content)
    return path


def start(folder, way):
    flag = str(folder / way.file) if way.file.startswith("own.") else None
    chat_format = load(folder, chat_template=flag, trust_request_chat_template=True)[1]
    return lambda: ids(chat_format, CHAT, template=None if way.name == "default" else way.name)


def refusal(folder, way):
    with pytest.raises(StartupError) as caught:
        start(folder, way)
    return str(caught.value)


def test_a_bom_and_crlf_change_no_token(bare, folder, way):
    theirs = AutoTokenizer.from_pretrained(bare).apply_chat_template(CHAT, chat_template=TEMPLATE)["input_ids"]
    for saved in (str, windows):
        save(folder, way, TEMPLATE, saved)
        assert start(folder, way)() == theirs


def test_a_mistake_stops_start_up_with_its_file_and_line(folder, way):
    path = save(folder, way, TEMPLATE.replace("m.content", "m.content }"), windows)
    assert refusal(folder, way).startswith(f"{path}, line 6{way.key}: unexpected '}}'; mend it")


def test_another_encoding_is_named_with_its_file_and_line(folder, way):
    path = save(folder, way, "\n" + TEMPLATE, encoding="latin-1")
    line = 5 if way == WAYS["listed"] else 2
    assert refusal(folder, way) == f"{path}, line {line}: this is not UTF-8."


def test_an_empty_template_or_file_is_refused(folder, way):
    path = save(folder, way, " \n", windows)
    assert refusal(folder, way).startswith(str(path))
    assert "is empty" in refusal(folder, way)
    path.write_bytes(b"")
    assert refusal(folder, way).startswith(f"{path}, line 1: this is not valid JSON" if way.key else f"{path}: ")


def test_a_mistake_that_a_request_meets_names_its_line_and_no_path(folder, way):
    path = save(folder, way, TEMPLATE.replace("m.content", "m.content + 1"), windows)
    with pytest.raises(InvalidRequest) as caught:
        start(folder, way)()
    assert f": {path.name}, line 6{way.key}: can only concatenate str" in caught.value.message
    assert "/" not in caught.value.message


@pytest.fixture(scope="module")
def trust_control_tokens(tokenizer):
    return jinja(tokenizer, trust_request_chat_template=True)


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        ("{{ 1 | absent }}", "No filter named 'absent'"),
        ("{% if tools %}{{ tools | absent }}{% endif %}", "No filter named 'absent'"),
        ("{{ 1 if tools and tools is absent }}", "No test named 'absent'"),
        ("{% if tools %}{{ tools | map('absent') }}{% endif %}", "No filter named 'absent'"),
        ("{% if tools %}{{ tools | selectattr('type', 'absent') }}{% endif %}", "No test named 'absent'"),
        ("{% endfor %}", "Encountered unknown tag 'endfor'"),
        ("{% break %}", "'break' outside loop"),
        ("{# never closed", "Missing end of comment tag"),
    ],
)
def test_mistakes_that_need_no_request(tokenizer, mistake, said):
    with pytest.raises(StartupError, match=f"^--chat-template, line 3: {said}; mend it"):
        jinja(tokenizer, f"{{{{ 1 }}}}\n\n{mistake}\n{{{{ 2 }}}}")


def test_a_template_may_ask_whether_a_filter_exists(tokenizer, trust_control_tokens):
    template = "{{ 1 | absent if 'absent' is filter else messages | map(attribute='role') | first }}"
    assert ids(trust_control_tokens, CHAT, template=template) == tokenizer.encode("user")


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("\n{{ mesages[0] }}", "line 2: 'mesages' is undefined"),
        ("{% if false %}\n\n{% elif absent.role %}\n{% endif %}", "line 3: 'absent' is undefined"),
        ("\n{% for m in 5 %}\n{% endfor %}", "line 2: 'int' object is not iterable"),
        ("{% macro f(m) %}\n{{ m + 1 }}\n{% endmacro %}\n{{ f(messages) }}", "line 2: can only concatenate list"),
        ("\n\n{{ absent | tojson }}", "line 3: Object of type Undefined"),
    ],
)
def test_mistakes_that_only_a_request_shows(trust_control_tokens, template, said):
    with pytest.raises(InvalidRequest, match=f"^The chat template failed on these messages: chat_template, {said}"):
        ids(trust_control_tokens, CHAT, template=template)


def test_a_templates_own_refusal_is_left_as_it_is(trust_control_tokens):
    with pytest.raises(InvalidRequest, match=r"^The chat template refused these messages: Roles must alternate\.$"):
        ids(trust_control_tokens, CHAT, template="\n{{ raise_exception('Roles must alternate.') }}")


def test_which_template_wins(folder):
    def shown(**flags):
        tokenizer, chat_format = load(folder, **flags)
        return tokenizer.hf.decode(ids(chat_format, CHAT[:1]))

    first = "{{ messages[0].content.split()[0] }}"
    for name in ("config", "legacy", "default"):
        save(folder, WAYS[name], name + first)
        assert shown() == f"{name}One"
    save(folder, WAYS["named"], "named" + first)
    save(folder, WAYS["default"], "{% broken")
    assert shown(chat_template="rag") == "namedOne"
    assert shown(chat_template=windows(first + "\nline")) == "One\nline"


@pytest.mark.parametrize("way", [WAYS["flag"], WAYS["default"]], ids=["flag", "default"])
@pytest.mark.parametrize(
    ("text", "said"),
    [
        (TEMPLATE.replace("in messages", "in mesages"), "leaves the user's text out"),
        (TEMPLATE.replace("m.content", "m.contents"), "leaves the user's text out"),
        ("404: Not Found", "leaves the user's text out"),
        (f"<!DOCTYPE html>\n<html><pre>{TEMPLATE}</pre></html>", "a web page"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 368\n", "Git LFS pointer"),
        (f"```\n{TEMPLATE}```\n", "Markdown fence"),
        (f"Use this:\n\n```jinja\n{TEMPLATE}```\n", "Markdown fence"),
        (json.dumps(TEMPLATE), "written as JSON"),
        (f'"chat_template": {json.dumps(TEMPLATE)},', "written as JSON"),
    ],
)
def test_a_file_that_would_spoil_every_prompt_stops_start_up(folder, way, text, said):
    path = save(folder, way, text, windows)
    assert re.match(f"{path}: .*{said}", refusal(folder, way))


def test_json_is_known_by_its_content_and_must_hold_a_template(folder):
    save(folder, WAYS["flag"], TEMPLATE)
    expected = start(folder, WAYS["flag"])()
    save(folder, WAYS["flag"], json.dumps({"chat_template": TEMPLATE}))
    assert start(folder, WAYS["flag"])() == expected
    save(folder, WAYS["flag"], json.dumps({"template": TEMPLATE}))
    assert "no default template under chat_template" in refusal(folder, WAYS["flag"])


def test_a_template_that_indexes_parts_is_given_parts(tokenizer):
    template = "{{ messages[0].content[0].text }}"
    assert ids(jinja(tokenizer, template), [user("Hi")]) == tokenizer.encode("Hi")
    with pytest.raises(StartupError, match="--chat-template-content-format"):
        jinja(tokenizer, template, chat_template_content_format="string")


@pytest.mark.parametrize("held", [5, ["text"], [{"name": "default"}], {"default": None}])
def test_a_template_of_the_wrong_shape_is_refused(folder, held):
    (path := folder / "chat_template.json").write_text(json.dumps({"chat_template": held}))
    assert refusal(folder, WAYS["legacy"]).startswith(f"{path}: chat_template must be a string")
