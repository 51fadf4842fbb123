import datetime

import openai_harmony as harmony
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai_harmony import Message, Role

from tercet.runtime.errors import InvalidRequest, StartupError
from tercet.v1.render_pb2 import TOOL_CHOICE_AUTO
from tercet_render.formats.harmony import load_encoding
from tests.render.chats import EMBEDS, SCHEMA, TOOL_LOOP, TOOLS, assistant, call, everywhere, ids, load, result, user
from tests.render.histories import HISTORIES, lost_words
from tests.support.tokenizers import HARMONY_TOKENS, o200k_file, save_harmony


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def loaded(tmp_path_factory, cache):
    save_harmony(folder := tmp_path_factory.mktemp("harmony"))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TIKTOKEN_ENCODINGS_BASE", raising=False)
        patch.setenv("XDG_CACHE_HOME", str(cache))
        return load(folder)


def test_the_vocabulary_is_made_from_the_models_tokenizer(loaded, cache, monkeypatch, tmp_path):
    tokenizer, chat_format = loaded
    assert chat_format.reply_format.content.opening == "<|channel|>final<|message|>"
    assert next(cache.rglob("*.tiktoken")).read_bytes() == o200k_file().read_bytes()
    monkeypatch.setenv("TIKTOKEN_ENCODINGS_BASE", str(tmp_path))
    with pytest.raises(StartupError, match="TIKTOKEN_ENCODINGS_BASE"):
        load_encoding(tokenizer)


def test_ids_are_those_of_openai_harmony(loaded, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_ENCODINGS_BASE", str(o200k_file().parent))
    encoding, say = harmony.load_harmony_encoding("HarmonyGptOss"), Message.from_role_and_content
    system = harmony.SystemContent.new().with_reasoning_effort(harmony.ReasoningEffort.HIGH)
    tools = [harmony.ToolDescription.new("weather", "Today's <sky>", SCHEMA)]
    weather = harmony.Author.new(Role.TOOL, "functions.weather")
    messages = [
        say(Role.SYSTEM, system.with_conversation_start_date(str(datetime.date.today()))),
        say(Role.DEVELOPER, harmony.DeveloperContent.new().with_instructions("Be brief.").with_function_tools(tools)),
        say(Role.USER, "Is 1 < 2?"),
        say(Role.ASSISTANT, "Yes.").with_channel("final"),
        say(Role.USER, "Weather in Tromsø and Rome?"),
        say(Role.ASSISTANT, "Look it up.").with_channel("analysis"),
        *(
            say(Role.ASSISTANT, f'{{"city": "{city}"}}')
            .with_channel("commentary")
            .with_recipient("functions.weather")
            .with_content_type("json")
            for city in ("Tromsø", "Rome")
        ),
        *(
            Message.from_author_and_content(weather, text).with_channel("commentary").with_recipient("assistant")
            for text in ("Snow", "Sun")
        ),
    ]
    theirs = encoding.render_conversation_for_completion(harmony.Conversation.from_messages(messages), Role.ASSISTANT)
    assert ids(loaded[1], TOOL_LOOP, tools=TOOLS, reasoning_effort="high", template="ignored") == theirs


def test_channels_and_continuing(loaded):
    tokenizer, chat_format = loaded
    later = {"role": "system", "content": "Stop."}
    messages = [user("Hi"), assistant("Wait.", tool_calls=[call("1", None)]), result("1", ""), later, assistant("It")]
    text = tokenizer.hf.decode(ids(chat_format, messages, add_generation_prompt=False, continue_final_message=True))
    assert "<|channel|>commentary<|message|>Wait.<|end|>" in text
    assert "<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>{}<|call|>" in text
    assert text.count("<|start|>developer") == 1
    assert text.endswith("Stop.<|end|><|start|>assistant<|channel|>final<|message|>It")


@settings(max_examples=50)
@given(st.lists(st.sampled_from([*HARMONY_TOKENS.values(), "<|", "end|>", " "]), min_size=1).map("".join))
def test_no_text_adds_a_control_token(loaded, text):
    def controls(text):
        messages, tools = everywhere(text, name=text)
        return [n for n in ids(loaded[1], [*messages, assistant(text)], tools=tools) if n >= min(HARMONY_TOKENS)]

    assert controls(text) == controls("plain")


@pytest.mark.parametrize("letter", ["a", " "])
def test_a_very_long_word_is_encoded_in_pieces(loaded, letter):
    assert letter * 300_000 in loaded[0].hf.decode(ids(loaded[1], [user(letter * 300_000)]))


@pytest.mark.parametrize(
    ("messages", "options", "param"),
    [
        ([user("Hi")], {"reasoning_effort": "none"}, "reasoning_effort"),
        ([user([EMBEDS])], {}, "prompt_embeds"),
        ([{"role": "system", "content": "a" * 5000}], {}, "messages"),
    ],
)
def test_refusals(loaded, messages, options, param):
    with pytest.raises(InvalidRequest) as caught:
        ids(loaded[1], messages, **options)
    assert caught.value.param == param


@pytest.mark.parametrize("name", HISTORIES)
def test_every_history_and_every_parameter_reaches_the_prompt(loaded, name):
    messages, tools = HISTORIES[name]
    prompt = loaded[0].hf.decode(ids(loaded[1], messages, tools=tools, tool_choice=TOOL_CHOICE_AUTO))
    assert lost_words(prompt, messages, tools) == []


def test_an_effort_that_the_model_lacks_is_the_nearest_one(loaded):
    assert ids(loaded[1], [user("Hi")], reasoning_effort="max") == ids(loaded[1], [user("Hi")], reasoning_effort="high")
