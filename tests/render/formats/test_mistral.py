import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mistral_common.protocol.instruct.messages import AssistantMessage, SystemMessage, ToolMessage, UserMessage
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.tool_calls import Function, FunctionCall, Tool, ToolCall
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from transformers import AutoTokenizer

from tercet.model.vocabulary import Vocabulary
from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import TOOL_CHOICE_AUTO, PromptLimits
from tercet_render.messages import Chat
from tests.render.chats import EMBEDS, SCHEMA, TOOL_LOOP, TOOLS, assistant, everywhere, ids, load, user
from tests.render.histories import HISTORIES, lost_words
from tests.support.models import prose
from tests.support.tokenizers import save_mistral_sentencepiece, save_tekken

INSTRUCT = "<s>{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"


@pytest.fixture(scope="module", params=[save_tekken, save_mistral_sentencepiece])
def folder(request, tmp_path_factory):
    request.param(folder := tmp_path_factory.mktemp("mistral"))
    return folder


@pytest.fixture(scope="module")
def loaded(folder):
    return load(folder)


@pytest.fixture(scope="module")
def vocabulary(loaded):
    return loaded[0].vocabulary(131072)


def test_ids_are_those_of_mistral_common(folder, loaded):
    reference = MistralTokenizer.from_file(next(folder.glob("t[eo]k*")))
    calls = [
        ToolCall(id=f"abcdefgh{n}", function=FunctionCall(name="weather", arguments=f'{{"city": "{city}"}}'))
        for n, city in ((1, "Tromsø"), (2, "Rome"))
    ]
    messages = [
        SystemMessage(content="Be brief."),
        UserMessage(content="Is 1 < 2?"),
        AssistantMessage(content="Yes."),
        UserMessage(content="Weather in Tromsø and Rome?"),
        AssistantMessage(tool_calls=calls),
        ToolMessage(tool_call_id="abcdefgh1", content="Snow"),
        ToolMessage(tool_call_id="abcdefgh2", content="Sun"),
    ]
    tools = [Tool(function=Function(name="weather", description="Today's <sky>", parameters=SCHEMA))]
    request, chat_format = ChatCompletionRequest(messages=messages, tools=tools), loaded[1]
    assert ids(chat_format, TOOL_LOOP, tools=TOOLS) == reference.encode_chat_completion(request).tokens

    request = ChatCompletionRequest(messages=[UserMessage(content="Hi"), AssistantMessage(content="It", prefix=True)])
    continued = ids(chat_format, [user("Hi"), assistant("It")], continue_final_message=True)
    assert continued == reference.encode_chat_completion(request).tokens
    assert chat_format.reply_format.calls[0].section_opening == "[TOOL_CALLS]["
    assert (chat_format.reply_format.HasField("reasoning"), chat_format.short_call_ids) == (False, True)


def test_plain_text(loaded, vocabulary):
    tokenizer, text = loaded[0], "Snow in Tromsø ☃\n 𝄞"
    assert Vocabulary(vocabulary).decode(tokenizer.encode(text)) == text
    assert tokenizer.pieces(tokenizer.encode("[INST]", add_special_tokens=True)) == ["<s>", "[INST]"]
    assert json.loads(json.dumps(tokenizer.info()))["tokenizer_class"] == "MistralTokenizer"


@settings(max_examples=50)
@given(st.lists(st.sampled_from(["[INST]", "</s>", "[TOOL_", "CALLS]", "[REFERENCE_DOC_1]"]), min_size=1).map("".join))
def test_no_text_adds_a_control_token(loaded, vocabulary, text):
    def controls(text):
        messages, tools = everywhere(text)
        return [n for n in ids(loaded[1], messages, tools=tools) if n in added]

    added = set(vocabulary.added_token_ids)
    assert controls(text) == controls("plain")


@pytest.mark.parametrize(
    ("messages", "options", "param"),
    [
        ([user("Hi")], {"template": "x"}, "chat_template"),
        ([user("Hi")], {"variables": {"a": 1}}, "chat_template"),
        ([user("Hi")], {"documents": [{"text": "a"}]}, "documents"),
        ([user("Hi")], {"continue_final_message": True}, "continue_final_message"),
        ([user("Hi"), assistant("It")], {"add_generation_prompt": False}, "continue_final_message"),
        ([user([EMBEDS])], {}, "prompt_embeds"),
    ],
)
def test_refusals(loaded, messages, options, param):
    with pytest.raises(InvalidRequest) as caught:
        ids(loaded[1], messages, **options)
    assert caught.value.param == param


def test_reasoning_is_kept_where_the_tokenizer_has_markers_for_it(tmp_path):
    save_tekken(tmp_path)
    tekken = json.loads((tmp_path / "tekken.json").read_text())
    names = [*(token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS), "[ARGS]", "[CALL_ID]"]
    tekken["special_tokens"] = [
        {"rank": rank, "token_str": name, "is_control": True}
        for rank, name in enumerate([*names, "[THINK]", "[/THINK]"])
    ]
    tekken["config"] |= {"version": "v13", "default_vocab_size": 3000}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken | {"vocab": tekken["vocab"][:2000]}))
    tokenizer, chat_format = load(tmp_path)
    assert chat_format.reply_format.reasoning.opening == "[THINK]"
    assert "[THINK]Look it up.[/THINK][TOOL_CALLS]weather[ARGS]" in "".join(
        tokenizer.pieces(ids(chat_format, TOOL_LOOP))
    )


@pytest.mark.parametrize("keep_start", [False, True])
def test_long_messages_are_cut_without_changing_what_truncation_keeps(loaded, keep_start):
    messages = [turn(prose(60, seed)) for seed in range(9) for turn in (user, assistant)]
    messages = [{"role": "system", "content": "Be brief."}, *messages, user("Why?")]
    whole, kept = ids(loaded[1], messages), slice(900) if keep_start else slice(-900, None)
    cut = loaded[1].encode(Chat(messages), PromptLimits(context_len=1000, keep_tokens=900, keep_start=keep_start))
    assert cut.token_ids[kept] == whole[kept]
    assert len(cut.token_ids) < len(whole) / 2


def test_a_folder_with_both_tokenizers_is_served_with_or_without_a_template(tmp_path):
    save_tekken(tmp_path)
    tekken = json.loads((tmp_path / "tekken.json").read_text())
    tekken["config"] |= {"default_vocab_size": 3000}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken | {"vocab": tekken["vocab"][:2000]}))
    AutoTokenizer.from_pretrained(tmp_path, mistral_format=False).save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
    assert (tmp_path / "tokenizer.json").exists()
    messages = [user("Snow in Tromsø's hills?")]
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(messages)["input_ids"]
    assert ids(load(tmp_path)[1], messages) == expected
    assert ids(load(tmp_path, chat_template=INSTRUCT, tokenizer_mode="hf")[1], messages) == expected
    (tmp_path / "chat_template.jinja").write_text(INSTRUCT)
    assert ids(load(tmp_path)[1], messages) == expected


def test_every_history_reaches_the_prompt(loaded, vocabulary):
    lost = {}
    for name, (messages, tools) in HISTORIES.items():
        prompt = Vocabulary(vocabulary).decode(ids(loaded[1], messages, tools=tools, tool_choice=TOOL_CHOICE_AUTO))
        lost |= {name: words} if (words := lost_words(prompt, messages, tools)) else {}
    assert lost == {}
