"""Histories and tools that clients send. Every word in capitals must reach the prompt."""

import itertools
import json
import re

from tests.render.chats import assistant, call, parts, result, user

_WORD = re.compile(r"[A-Z]+_[A-Z]+|\b8675\d{3}\b")


def system(content, role="system"):
    return {"role": role, "content": content}


def function(name, parameters=None, description="ITS_PURPOSE"):
    given = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in given.items() if value is not None}}


def fields(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)[:1]}


def calling(*letters, content=None, prefix="chatcmpl-tool-0123456789abcde", **more):
    calls = [call(prefix + letter, json.dumps({"path": f"ARGUMENT_{letter}"}), "READ_FILE") for letter in letters]
    return assistant(content, tool_calls=calls, **more)


def answer(letter, content=None, prefix="chatcmpl-tool-0123456789abcde"):
    return result(prefix + letter, f"RESULT_{letter}" if content is None else content)


def without(key, message):
    if "tool_calls" in message:
        return message | {"tool_calls": [without(key, each) for each in message["tool_calls"]]}
    return {name: value for name, value in message.items() if name != key}


def with_arguments(arguments):
    return [
        ASK,
        assistant(None, tool_calls=[call("abcdefghA", arguments, "READ_FILE")]),
        answer("A", prefix="abcdefgh"),
    ]


TEXT = {"type": "string"}
READ = [function("READ_FILE", fields(path=TEXT | {"description": "ITS_PATH"}))]
RULES, ASK, AGAIN, SAID = system("SYSTEM_A"), user("USER_A"), user("USER_B"), assistant("ASSISTANT_A")
LATE = system("SYSTEM_LATE")
STEP = [ASK, calling("A"), answer("A")]
VALUES = {"n": 8675001, "b": True, "z": None, "o": {"k": ["ARGUMENT_A", 2.5]}, "l": [], "s": 'a "b"\nARGUMENT_B'}

CHATS = {
    "a question": [ASK],
    "a system message": [RULES, ASK, SAID, AGAIN],
    "a developer message": [system("SYSTEM_A", "developer"), ASK],
    "two system messages first": [RULES, system("SYSTEM_B"), ASK],
    "system and developer first": [RULES, system("SYSTEM_B", "developer"), ASK],
    "only a system message": [RULES],
    "a late system message, last": [RULES, ASK, LATE],
    "a late system message, and no first": [ASK, SAID, LATE, AGAIN],
    "a late developer message": [RULES, ASK, system("SYSTEM_LATE", "developer"), SAID, AGAIN],
    "two users in a row": [RULES, ASK, AGAIN],
    "two assistants in a row": [ASK, SAID, assistant("ASSISTANT_B"), AGAIN],
    "an assistant first": [SAID, ASK],
    "an assistant after the system": [RULES, SAID, ASK],
    "an assistant last": [ASK, SAID],
    "parts": [
        system(parts("SYSTEM_A", "SYSTEM_B")),
        user(parts("USER_A", "USER_C")),
        assistant(parts("ASSISTANT_A", "ASSISTANT_B")),
        AGAIN,
    ],
    "empty turns": [system(""), ASK, assistant(""), user(""), assistant(None), user([]), SAID, AGAIN],
    "only reasoning": [ASK, assistant(None, reasoning="Hm."), AGAIN],
    "an answer with reasoning": [ASK, assistant("ASSISTANT_A", reasoning="Hm."), AGAIN],
}
CALLS = {
    "a call": [RULES, *STEP],
    "empty text beside a call": [ASK, calling("A", content=""), answer("A")],
    "text beside a call": [ASK, calling("A", content="ASSISTANT_A"), answer("A"), assistant("ASSISTANT_B"), AGAIN],
    "text and reasoning beside a call": [ASK, calling("A", content=parts("ASSISTANT_A"), reasoning="Hm."), answer("A")],
    "text, then a call": [ASK, SAID, calling("A"), answer("A")],
    "two calls": [ASK, calling("A", "B"), answer("A"), answer("B")],
    "two calls, a turn each": [ASK, calling("A"), calling("B"), answer("A"), answer("B")],
    "results out of order": [ASK, calling("A", "B", "C"), answer("C"), answer("A"), answer("B")],
    "a user after a result": [*STEP, AGAIN],
    "a user before a result": [ASK, calling("A"), AGAIN, answer("A")],
    "a system message after a result": [RULES, ASK, calling("A", reasoning="Hm."), answer("A"), LATE],
    "a system message between results": [ASK, calling("A", "B"), answer("A"), LATE, answer("B")],
    "a call first": [RULES, calling("A"), answer("A")],
    "a call with no result": [ASK, calling("A"), AGAIN],
    "a call last": [ASK, calling("A")],
    "one of two results": [ASK, calling("A", "B"), answer("B"), SAID, AGAIN],
    "a result with no call": [ASK, answer("A")],
    "a result first": [answer("A"), ASK],
    "a result too many": [*STEP, answer("B"), SAID, AGAIN],
    "two results of a call": [*STEP, answer("A", "RESULT_B")],
    "empty results": [ASK, calling("A", "B"), answer("A", ""), answer("B", [])],
    "a result in parts": [ASK, calling("A"), answer("A", parts("RESULT_A", "RESULT_B"))],
    "a result in JSON": [ASK, calling("A"), answer("A", '{"content": "RESULT_A", "more": "RESULT_B"}')],
    "short ids": [ASK, calling("A", "B", prefix=""), answer("A", prefix=""), answer("B", prefix="")],
    "odd ids": [ASK, calling("A", prefix="functions.f:0_"), answer("A", prefix="functions.f:0_")],
    "no ids": [ASK, without("id", calling("A", "B")), *(without("tool_call_id", answer(each)) for each in "AB")],
    "an id used twice": [*STEP, calling("A"), answer("A", "RESULT_B")],
    "no type": [ASK, without("type", calling("A")), answer("A")],
    "no arguments": with_arguments(""),
    "arguments of every type": with_arguments(json.dumps(VALUES)),
    "arguments cut off": with_arguments('{"path": "ARGUMENT_A'),
}
AGENT = [
    RULES,
    ASK,
    system("SYSTEM_B"),
    *itertools.chain.from_iterable(
        [calling(a, b, content=f"ASSISTANT_{a}"), answer(b), answer(a), *extra]
        for (a, b), extra in zip(("AB", "CD", "EF", "GH"), ([], [LATE], [], [AGAIN]), strict=True)
    ),
]
"""As Claude Code sends one."""

_PLACE = fields(FIELD_A=TEXT | {"description": "ABOUT_A"}, FIELD_B={"enum": ["VALUE_A", "VALUE_B"], "type": "string"})
_REF = {"$ref": "#/$defs/Place"}
_KINDS = [fields(kind={"const": f"VALUE_{x}"}, **{f"FIELD_{x}": TEXT}) for x in "AB"]
_TREE = fields(FIELD_A=TEXT, FIELD_B={"type": "array", "items": _REF})
PARAMETERS = {
    "no parameters": None,
    "empty parameters": {},
    "no properties": {"type": "object"},
    "nothing required": {"type": "object", "properties": {"FIELD_A": TEXT}},
    "a list of types": fields(
        FIELD_A={"type": ["string", "null"], "enum": ["VALUE_A", None]}, FIELD_B={"type": ["string", "number"]}
    ),
    "boolean schemas": fields(FIELD_A=True, FIELD_B={}, FIELD_C={"type": "array", "items": True})
    | {"additionalProperties": False},
    "an array of anything": fields(FIELD_A={"type": "array"}, FIELD_B={"type": "object", "additionalProperties": True}),
    "nested objects": fields(FIELD_C=_PLACE, FIELD_D={"type": "array", "items": fields(FIELD_E=TEXT)}),
    "a reference": fields(FIELD_C=_REF | {"description": "ABOUT_C"}) | {"$defs": {"Place": _PLACE}},
    "a reference at the root": _REF | {"$defs": {"Place": _PLACE}},
    "an optional reference": fields(FIELD_C={"anyOf": [_REF, {"type": "null"}], "default": None})
    | {"$defs": {"Place": _PLACE}},
    "a recursive reference": fields(FIELD_C=_REF) | {"$defs": {"Place": _TREE}},
    "a union of objects": fields(FIELD_C={"anyOf": _KINDS}),
    "a union at the root": {"type": "object", "oneOf": _KINDS},
    "a union of constants": fields(FIELD_A={"anyOf": [{"const": "VALUE_A"}, {"const": "VALUE_B"}]}),
    "allOf": fields(FIELD_C={"allOf": [_PLACE, fields(FIELD_D=TEXT)]}),
    "numbers to choose from": fields(FIELD_A={"type": "integer", "enum": [8675001, 8675002], "default": 8675001}),
    "a map": fields(FIELD_C={"type": "object", "additionalProperties": _PLACE}),
    "a tuple": fields(FIELD_C={"type": "array", "prefixItems": [TEXT, _PLACE]}),
    "parameters named as keywords": fields(
        **{name: TEXT | {"description": f"ABOUT_{name.upper()}"} for name in ("type", "description", "items")}
    ),
}

HISTORIES = {
    **{name: (messages, []) for name, messages in CHATS.items()},
    **{f"{name}, with tools": (messages, READ) for name, messages in CHATS.items()},
    **{name: (messages, READ) for name, messages in CALLS.items()},
    "a call, and no tools": (STEP, []),
    "an agent's loop": (AGENT, READ),
    "a tool with no description": ([ASK], [function("READ_FILE", fields(FIELD_A=TEXT), None)]),
    **{name: ([ASK], [function("READ_FILE", parameters)]) for name, parameters in PARAMETERS.items()},
}
"""By name, the messages and the tools."""


def lost_words(prompt: str, messages: object, tools: object) -> list[str]:
    return sorted(
        {word for word in _WORD.findall(json.dumps([messages, tools]).replace("\\n", " ")) if word not in prompt}
    )
