import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pydantic
import pytest

from tests.support.models import CHAT_MODEL
from tests.support.processes import as_messages, streamed_text

CHAT = "/v1/chat/completions"


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
SCHEMAS = {
    "a person": record(name=TEXT, age=WHOLE),
    "a mood": record(mood={"enum": ["happy", "sad", "calm"]}),
    "a percentage": record(percent={"type": "integer", "minimum": 0, "maximum": 100}),
    "a price": record(price={"type": "number", "exclusiveMinimum": 0}, currency={"const": "EUR"}),
    "three colours": {"type": "array", "items": TEXT, "minItems": 3, "maxItems": 3},
    "a birthday": record(date={"type": "string", "format": "date"}),
    "a postcode": record(code={"type": "string", "pattern": "^[A-Z]{2}[0-9]{3}$"}),
    "an address": record(city=TEXT, street=record(name=TEXT, number=WHOLE)),
    "a switch": record(on={"type": "boolean"}, note={"type": ["string", "null"]}),
    "a point": {"type": "array", "prefixItems": [WHOLE, WHOLE], "items": False, "minItems": 2},
    "a cat or a dog": {"anyOf": [record(cat=TEXT), record(dog=TEXT, barks={"type": "boolean"})]},
    "a book": record(title=TEXT, author={"$ref": "#/$defs/Author"}) | {"$defs": {"Author": record(name=TEXT)}},
    "a linked list": record(value=WHOLE, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "a short word": {"type": "string", "minLength": 2, "maxLength": 8},
    "a multiple of five": record(n={"type": "integer", "multipleOf": 5}),
    "a shopping list": record(items={"type": "array", "items": record(name=TEXT, count=WHOLE), "maxItems": 4}),
    "a user": record(id=WHOLE) | {"properties": {"id": WHOLE, "nickname": TEXT}},
    "a shape": {
        "oneOf": [record(kind={"const": "circle"}, radius=WHOLE), record(kind={"const": "square"}, side=WHOLE)]
    },
    "a city": {"type": "object", "allOf": [{"properties": {"name": TEXT}}, {"required": ["name"]}], "maxProperties": 3},
    "a greeting": record(**{"语言": {"enum": ["中文", "日本語"]}, 'say "hi"': TEXT}),
}


def in_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def content(reply):
    return reply["choices"][0]["message"]["content"]


def test_sampled_replies_over_twenty_schemas(server):
    def ask(topic):
        return server.chat(
            f"Describe {topic} in JSON.", n=3, seed=1, temperature=1, max_tokens=300, **in_format(SCHEMAS[topic])
        )

    with ThreadPoolExecutor(4) as pool:
        replies = dict(zip(SCHEMAS, pool.map(ask, SCHEMAS), strict=True))
    finished = [
        (topic, c) for topic, reply in replies.items() for c in reply["choices"] if c["finish_reason"] == "stop"
    ]
    print(len(finished), "of 60 finished")
    assert len(SCHEMAS) == 20
    assert len(finished) >= 52
    for topic, choice in finished:
        jsonschema.validate(
            json.loads(choice["message"]["content"]), SCHEMAS[topic], format_checker=jsonschema.FormatChecker()
        )


def test_the_openai_client_parses_a_nested_model(client):
    class City(pydantic.BaseModel):
        name: str
        size: Literal["small", "large"]

    class Country(pydantic.BaseModel):
        name: str
        capital: City

    messages = as_messages("Describe France and its capital in JSON.")
    reply = client.chat.completions.parse(model=CHAT_MODEL, messages=messages, response_format=Country, temperature=0)
    assert reply.choices[0].message.parsed.capital.name == "Paris"


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}/[a-c]"}}, r"\d{3}/[a-c]"),
        ({"structured_outputs": {"choice": ['say "a"\\', "b|c", "\x7f\n"]}}, r'say "a"\\|b\|c|\x7f\n'),
        ({"structured_outputs": {"grammar": 'start: "x" DIGIT DIGIT\nDIGIT: /[0-9]/'}}, r"x\d\d"),
        ({"structured_outputs": {"grammar": 'root ::= "y" [0-9]'}}, r"y\d"),
        (
            {"structured_outputs": {"json": record(a={"const": [1]}), "disable_any_whitespace": True}},
            r'\{"a": ?\[1\]\}',
        ),
        (
            {"structured_outputs": {"json": record(a={"const": 1}), "whitespace_pattern": "\t"}},
            r'\{\t?"a"\t?:\t?1\t?\}',
        ),
        (
            {
                "structured_outputs": {
                    "json": '{"type": "object", "properties": {}}',
                    "disable_additional_properties": True,
                }
            },
            r"\{\s*\}",
        ),
        ({"response_format": {"type": "json_object"}, "max_tokens": 4}, r'(?s)\{\s*["}].*'),
        ({"guided_json": {"enum": [7]}}, "7"),
        ({"guided_regex": "a{3}", "min_tokens": 9, "ignore_eos": True}, "aaa"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": 'start: "z"'}, "z"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_each_way_to_ask(server, body, pattern):
    body = {"n": 4, "seed": 0, "max_tokens": 40} | body
    texts = [choice["message"]["content"] for choice in server.chat("Hello", **body)["choices"]]
    texts += [choice["text"] for prompt in ("Hello", [500]) for choice in server.complete(prompt, **body)["choices"]]
    assert [text for text in texts if not re.fullmatch(pattern, text)] == []


def test_characters_split_across_tokens_arrive_whole(server):
    body = {"messages": as_messages("Hi"), "logprobs": True, "top_logprobs": 5, **in_format({"const": "龘🦉"})}
    plain = server.post(CHAT, **body)
    assert streamed_text(server.stream(CHAT, **body)) == content(plain) == '"龘🦉"'
    assert {len(entry["top_logprobs"]) for entry in plain["choices"][0]["logprobs"]["content"]} == {5}


@pytest.mark.parametrize("kind", ["references", "rules", "brackets", "repeats"])
def test_a_monstrous_grammar_harms_nobody(server, kind):
    chain = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(4000)} | {"d4000": WHOLE}
    rule = {
        "references": {"json": {"$ref": "#/$defs/d0", "$defs": chain}},
        "rules": {"grammar": "start: r0\n" + "".join(f'r{n}: r{n + 1} "a"\n' for n in range(12000)) + 'r12000: "a"'},
        "brackets": {"grammar": "start: " + "(" * 100_000 + '"a"' + ")" * 100_000},
        "repeats": {"regex": "((a{1,999}b?){1,999}a){999}"},
    }[kind]
    bystander = server.stream(prompt="Go", max_tokens=60, ignore_eos=True)
    next(bystander)
    response = server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2, "structured_outputs": rule})
    assert response.status_code in (200, 400), response.text
    assert list(bystander)[-1]["choices"][0]["finish_reason"] == "length"
    assert "exited" not in server.log


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [('start: "a" x\nx: x "b"', "dead end"), ("start: /[0-9]{100}/ x\nx: /[a-z ]/ | x x x", "too many alternatives")],
    ids=["dead end", "too costly"],
)
def test_a_grammar_that_fails_late_is_the_callers_fault(quick_server, grammar, cause):
    body = {"prompt": "Hi", "max_tokens": 500, "min_tokens": 500, "seed": 1, "guided_grammar": grammar}
    response = quick_server.http.post("/v1/completions", json=body)
    assert (response.status_code, cause in response.text) == (400, True), response.text


def flags(count, prefix="flag"):
    properties = {f"{prefix}_{number}": {"type": "boolean"} for number in range(count)}
    return {"type": "object", "properties": properties}


@pytest.mark.parametrize("count", [400, 1024])
def test_an_object_with_many_optional_properties_is_served(quick_server, hf_tokenizer, count):
    schema = flags(count) | {"additionalProperties": False}
    later = {token: -100 for text in ("}", "{}", " }", " {}") for token in hf_tokenizer.encode(text)}
    reply = quick_server.chat("Hi", max_tokens=2000, seed=1, logit_bias=later, **in_format(schema))
    jsonschema.validate(answer := json.loads(content(reply)), schema)
    assert answer


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (flags(4000), "4000 optional properties"),
        ({"allOf": [flags(700, "a"), flags(700, "b")]}, "too many alternatives"),
    ],
    ids=["counted", "tried"],
)
def test_a_wider_one_is_refused_before_the_reply(quick_server, schema, cause):
    response = quick_server.http.post(CHAT, json={"messages": as_messages("Hi"), "stream": True} | in_format(schema))
    assert (response.status_code, cause in response.text) == (400, True)


def test_a_call_to_one_of_the_most_tools_can_be_forced(quick_server):
    parameters = record(**{f"field_{number}": {"type": "boolean"} for number in range(4)})
    tools = [{"type": "function", "function": {"name": f"f{n}", "parameters": parameters}} for n in range(1024)]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "truncate_prompt_tokens": 50}
    [call] = quick_server.chat("Hi", tools=tools, max_tokens=600, seed=1, **options)["choices"][0]["message"][
        "tool_calls"
    ]
    jsonschema.validate(json.loads(call["function"]["arguments"]), parameters)


def test_a_complete_answer_may_end_whatever_tokens_are_allowed(server, hf_tokenizer):
    assert content(server.chat("Hi", guided_choice=["yes"], allowed_token_ids=hf_tokenizer.encode("yes"))) == "yes"


def test_large_but_honest_constraints_are_within_the_limits(server):
    choices = [f"item {number}" for number in range(5000)]
    assert content(server.chat("Pick one.", guided_choice=choices)) in choices
    wide = {"type": "object", "properties": {f"field_{number}": WHOLE for number in range(300)}}
    assert content(server.chat("Fill it in.", max_tokens=30, seed=1, **in_format(wide))).startswith("{")
    tools = [{"function": {"name": f"tool_{number}", "parameters": record(text=TEXT)}} for number in range(100)]
    assert server.chat("Go.", tools=tools, tool_choice="required", max_tokens=30, truncate_prompt_tokens=40)["choices"][
        0
    ]["message"]["tool_calls"]
