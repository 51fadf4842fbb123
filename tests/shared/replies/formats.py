"""A format of every shape that chat templates have."""

from tercet.v1 import reply_format_pb2 as pb

THINK = {"opening": "<think>\n", "closing": "\n</think>\n\n"}
OBJECT = '{"name": "{name}", "arguments": '
NEXT_MESSAGE = "<|end|><|start|>assistant"


def call(opening, closing="", section=("", ""), separator="", syntax="JSON", **rest):
    return pb.CallFormat(
        opening=opening,
        closing=closing,
        section_opening=section[0],
        section_closing=section[1],
        separator=separator,
        syntax=f"ARGUMENT_SYNTAX_{'TAGGED' if 'tagged' in rest else syntax}",
        **rest,
    )


def reply(*calls, reasoning=THINK, **rest):
    return pb.ReplyFormat(calls=calls, reasoning=reasoning, **rest)


def around(opening, closing="", **rest):
    return {"opening": opening, "closing": closing, **rest}


HERMES = reply(call("<tool_call>\n" + OBJECT, "}\n</tool_call>", separator="\n"))
BARE = reply(
    call('{"name": "{name}", "parameters": ', "}", separator="; "),
    call('{"name": "{name}", "parameters": ', "}", ("<|python_tag|>", ""), "; "),
    reasoning=None,
)
MISTRAL = reply(
    call("[TOOL_CALLS]{name}[ARGS]"),
    call("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]"),
    reasoning=around("[THINK]", "[/THINK]"),
)
PYTHON = reply(
    call("{name}", "", ("[", "]"), ", ", "PYTHON"),
    call("{name}", "", ("<|python_start|>[", "]<|python_end|>"), ", ", "PYTHON"),
)
XML = reply(
    call(
        "<tool_call>\n<function={name}>\n",
        "</function>\n</tool_call>",
        separator="\n",
        tagged=around("<parameter={key}>\n", "\n</parameter>\n"),
    )
)
KEY_VALUE = reply(
    call(
        "<tool_call>{name}\n",
        "</tool_call>",
        ("\n", ""),
        "\n",
        tagged=around("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>\n"),
    )
)
TYPED = reply(
    call(
        '<｜X｜invoke name="{name}">\n',
        "\n</｜X｜invoke>",
        ("\n\n<｜X｜calls>\n", "\n</｜X｜calls>"),
        "\n",
        tagged=around(
            '<｜X｜parameter name="{key}" string="{type}">',
            "</｜X｜parameter>",
            separator="\n",
            type_names=dict.fromkeys(("number", "boolean", "null", "array", "object"), "false") | {"string": "true"},
        ),
    )
)
NESTED = reply(
    call(
        ']<]ns[>[<invoke name="{name}">',
        "]<]ns[>[</invoke>\n",
        ("]<]ns[>[<tool_call>\n", "]<]ns[>[</tool_call>"),
        tagged=around("]<]ns[>[<{key}>", "]<]ns[>[</{key}>", item_key="item"),
    )
)
BARE_KEYS = reply(
    call("<|tool_call>call:{name}", "<tool_call|>", syntax="BARE_KEYS", string_delimiter='<|"|>'),
    reasoning=around("<|channel>thought\n", "\n<channel|>"),
)
HARMONY = reply(
    call("<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>", separator=NEXT_MESSAGE),
    call(" to=functions.{name}<|channel|>commentary json<|message|>", separator=NEXT_MESSAGE),
    call("<|channel|>analysis to=functions.{name}<|message|>", separator=NEXT_MESSAGE),
    reasoning=around("<|channel|>analysis<|message|>", NEXT_MESSAGE),
    content=around("<|channel|>final<|message|>"),
    preamble=around("<|channel|>commentary<|message|>", NEXT_MESSAGE),
)
LISTED = reply(call(OBJECT, ', "id": "{id}"}', ("[TOOL_CALLS][", "]"), ", "))

FORMATS = {
    "object": HERMES,
    "bare object": BARE,
    "list of objects": LISTED,
    "list after a word": reply(call(OBJECT, "}", (" functools[", "]"), ", ")),
    "name as key": reply(call('{"{name}": ', "}", ("<|calls|>[", "]<|/calls|>"), ", ")),
    "wrapped content": reply(
        call('{"n": "{index}", "f": "{name}", "with": ', "}", ("<|act|>[\n    ", "\n]<|/act|>"), ",\n    "),
        content=around("<|text|>", "<|/text|>"),
    ),
    "name first": MISTRAL,
    "id after the name": reply(call("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]")),
    "id before the name": reply(call("<|call|>{id}<|name|>{name}<|args|>", "<|/call|>", ("<|calls|>", ""))),
    "index after the name": reply(
        call("<|call|>functions.{name}:{index}<|args|>", "<|/call|>", ("<|calls|>", "<|/calls|>"))
    ),
    "fenced": reply(
        call("<|call|>function<|sep|>{name}\n```json\n", "\n```<|/call|>", ("<|calls|>", "<|/calls|>"), "\n"),
        reasoning=around("My reasoning:\n", "\n[BEGIN ANSWER]\n"),
    ),
    "name in a tag": reply(call("<function={name}>", "</function>")),
    "recipients": reply(
        call("{name}\n", separator=">>>"), reasoning=None, content=around("all\n"), preamble=around("all\n", ">>>")
    ),
    "python": PYTHON,
    "python in tags": reply(call("{name}", "", ("<|calls|>[", "]<|/calls|>"), ", ", "PYTHON")),
    "bare keys": BARE_KEYS,
    "tagged": XML,
    "keys and values": KEY_VALUE,
    "typed": TYPED,
    "nested": NESTED,
    "verbatim": reply(
        call(
            '<function name="{name}">',
            "</function>",
            ("\n", ""),
            "\n",
            tagged=around('<param name="{key}">', "</param>", verbatim=around("<![CDATA[", "]]>")),
        )
    ),
    "words between tokens": reply(
        call(
            '<|open|>call tool="{name}" index="{index}"<|sep|>',
            "<|close|>call<|sep|>",
            ("<|open|>tools<|sep|>", "<|close|>tools<|sep|>"),
            first_index=1,
            tagged=around(
                '<|open|>argument key="{key}" type="{type}"<|sep|>',
                "<|close|>argument<|sep|>",
                type_names={name: name for name in ("string", "number", "boolean", "null", "array", "object")},
            ),
        ),
        reasoning=around("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        content=around("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
        ending="<|close|>message<|sep|>",
    ),
    "channels": HARMONY,
    "tagged messages": reply(
        call(
            ' to={name}<|message|><x:calls>\n<x:invoke name="{name}">\n',
            "</x:invoke>\n</x:calls>",
            separator=NEXT_MESSAGE,
            tagged=around('<x:parameter name="{key}">', "</x:parameter>\n"),
        ),
        reasoning=around(" to=self<|message|>", NEXT_MESSAGE),
        content=around(" to=user<|message|>"),
        preamble=around(" to=commentary<|message|>", NEXT_MESSAGE),
    ),
    "name twice": reply(
        call('{name}<|call|>{"name":"{name}","args":', "}<|end|>", separator="<|start|>"),
        reasoning=around("<|think|>", "<|end|><|start|>"),
        content=around("<|text|>", "<|end|>"),
        preamble=around("<|text|>", "<|end|><|start|>"),
    ),
}
