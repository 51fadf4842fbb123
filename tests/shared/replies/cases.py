"""Replies as models really write them, and what each must be parsed into: format, parameters, text, result."""

from tercet.replies.reply import Reply
from tercet.v1.render_pb2 import REASONING_ENDED, REASONING_OPEN
from tests.shared.replies.formats import (
    BARE,
    BARE_KEYS,
    FORMATS,
    HARMONY,
    HERMES,
    KEY_VALUE,
    LISTED,
    MISTRAL,
    NESTED,
    PYTHON,
    TYPED,
    XML,
)

OPEN, ENDED, NO_TOOLS = {"reasoning": REASONING_OPEN}, {"reasoning": REASONING_ENDED}, {"tools": []}
F, G = ("f", '{"n": 1}'), ("g", "{}")
F_JSON, G_JSON = '{"name": "f", "arguments": {"n": 1}}', '{"name": "g"}'
F_CALL, UNDECLARED = f"<tool_call>{F_JSON}</tool_call>", '{"name": "delete_all", "arguments": {}}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
TO_F = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}'


def called(*calls, reasoning="", content=""):
    return Reply(reasoning, content, calls)


def case(described, text, expected, params=None):
    return described, params or {}, text, expected


def unchanged(described, *texts, params=None):
    return [case(described, text, Reply(content=text), params) for text in texts]


def all_call_f(described, *texts):
    return [case(described, text, called(F)) for text in texts]


def mended(written, arguments):
    text = f'<tool_call>{{"name": "f", "arguments": {written}}}</tool_call>'
    return case(HERMES, text, called(("f", arguments)))


def function(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<function={name}>\n{parameters}</function>"


def xml(name, **values):
    return f"<tool_call>\n{function(name, **values)}\n</tool_call>"


REASONING = [
    case(HERMES, "\n<think>\n a\n\nb \n</think>\n\n Hi\n", Reply(" a\n\nb ", "Hi\n")),
    case(HERMES, "<think>\n\n</think>\n\nHi</think>", Reply("", "Hi</think>")),
    case(HERMES, "<think>a<think></thi", Reply("a<think></thi")),
    case(HERMES, "<think>a</think>\n</think>\nb", Reply("a", "b")),
    case(HERMES, "</think>b", Reply("", "b")),
    case(HERMES, "<think>a</think>\n\n b", Reply("a", " b"), {"constrained": True}),
    *unchanged(HERMES, "", " Hi <think>a</think>", "<thi", " \n"),
    *unchanged(HERMES, "<think>a</think>b", params=ENDED),
    case(HERMES, "\n a\n</think>b", Reply(" a", "b"), OPEN),
    case(HERMES, " <think>\na</think>b", Reply("a", "b"), OPEN),
    case(MISTRAL, '[THINK]a[/THINK]b[TOOL_CALLS]f[ARGS]{"n": 1}', called(F, reasoning="a", content="b")),
    # A call in reasoning counts only if the reply ends with it.
    case(HERMES, f"<think>a\n{F_CALL}\n<tool_call>{G_JSON}\n", called(F, G, reasoning="a")),
    case(XML, f"a<tool_call>b\n{function('f', n=1)}", called(F, reasoning="a<tool_call>b"), OPEN),
    case(HERMES, f"<think>{F_CALL} No.\n{F_CALL}", called(F, reasoning=f"{F_CALL} No.")),
    case(HERMES, f"<think>a{F_CALL}\n</think>b", Reply(f"a{F_CALL}", "b")),
    case(HERMES, f"<think>a{F_CALL} would be rash.", Reply(f"a{F_CALL} would be rash.")),
    case(HERMES, f"<think><tool_call>{UNDECLARED}", Reply(f"<tool_call>{UNDECLARED}")),
    case(HERMES, f"<think><tool_call>{F_JSON[:-3]}", Reply(f"<tool_call>{F_JSON[:-3]}")),
    case(HERMES, f'<think><tool_call>{{"name": "</think>{F_CALL}', called(F, reasoning='<tool_call>{"name": "')),
    case(HARMONY, f"<|channel|>analysis<|message|>Hm.{TO_F}", called(F, reasoning="Hm.")),
]

OBJECTS = [
    case(HERMES, f"\n<tool_call>\n{F_JSON}\n</tool_call>\n<tool_call>{G_JSON}</tool_call>\n", called(F, G)),
    case(HERMES, f"So:\n{F_CALL} Done.", called(F, content="So:\n Done.")),
    case(HERMES, f"{F_CALL}\n```sh\n[x]", called(F, content="\n```sh\n[x]")),
    *all_call_f(
        HERMES,
        '<tool_call>{"arguments": {"n": "1"}, "name": "f"}</tool_call>',
        r'<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}</tool_call>',
        '<tool_call>{"name": "functions.f", "parameters": {"n": 1},}</tool_call>',
        "<tool_call>{'name': 'f', 'args': {'n': 1}}",
        "<tool_call>{name: 'f', arguments: {n: 1}}",
        '<tool_call>{"name": "f", "arguments": {"n": 1}</tool_call>',
        '<tool_call>{"name": "f", "n": 1}</tool_call>',
        '<tool_call>{"f": {"n": 1}}</tool_call>',
        f'<tool_call>{{"id": 7, "type": "function", "function": {F_JSON}}}</tool_call>',
        f"<tool_call>{{{F_JSON}}}</tool_call></tool_call>",
        f"<tool_call>\n```json\n{F_JSON}\n```\n</tool_call>",
        f"```xml\n{F_CALL}\n```",
        f"```json\n{F_JSON}\n```",
        f"{F_JSON}\n</tool_call>",
    ),
    case(HERMES, f"<tool_call>[{F_JSON}, {F_JSON}]</tool_call>", called(F, F)),
    case(HERMES, '<tool_call>{"name": "g", "arguments": null}</tool_call>', called(G)),
    case(HERMES, '<tool_call>{"name": "f", "arguments": {"s": "cu', called(("f", '{"s": "cu'))),
    case(HERMES, '<tool_call>{"name": "f", "arguments": {"n": 1</tool_call>a', called(("f", '{"n": 1'), content="a")),
    case(HERMES, '<tool_call>{"name": "g", "arguments": {}, "why": 1}', called(G, content='"why": 1}')),
    case(HERMES, f"<tool_call>no<tool_call>{G_JSON}", called(G, content="<tool_call>no")),
    case(
        HERMES,
        f"<tool_call>{UNDECLARED}</tool_call>{F_CALL}",
        called(F, content=f"<tool_call>{UNDECLARED}</tool_call>"),
    ),
    *unchanged(HERMES, " <tool_call>", '<tool_call>{"name": "f', "<tool_call> </tool_call>", '<tool_call>{"name": 3}'),
    *unchanged(HERMES, G_JSON, f"Try {F_JSON}", UNDECLARED, "```python\nf(n=1)\n```", "[1]"),
    *unchanged(HERMES, """<tool_call>{"name": "say", "arguments": {"s": "<tool_call>{'name': 'g'}"}}</tool_call>\n"""),
    *unchanged(HERMES, F_CALL, params=NO_TOOLS),
    *unchanged(HERMES, """["<tool_call>{'name': 'g'}"]""", params={"constrained": True}),
    case(BARE, f' {{"name": "f", "parameters": {{"n": 1}}}}; {G_JSON};', called(F, G)),
    case(BARE, '{"type": "function", "name": "f", "parameters": {"n": 1}} Done', called(F, content=" Done")),
    case(BARE, f"So<|python_tag|>{G_JSON}", called(G, content="So")),
    *unchanged(BARE, '{"name": "Al"}', '{"name": "f", "age": 3}', "{}", f"Try {F_JSON}", "<|python_tag|>print(1)"),
    case(LISTED, f"[TOOL_CALLS] [{F_JSON}, {UNDECLARED}, {G_JSON}]", called(F, G, content=f" {UNDECLARED},")),
    case(LISTED, f'[TOOL_CALLS]{F_JSON}, {{"na', called(F, content=' {"na')),
]

VALUES = [
    *(
        mended(same, same)
        for same in (r'{"s":"}\"</tool_call>\\<pad>","o":{"name":[ ]}}', r'{ "s" : "\ud83e\udd89\/" }')
    ),
    mended('{"s": "a\n\tb"}', r'{"s": "a\n\tb"}'),
    mended(r'{"s": "\d+\.\'\x41\u12\ud800"}', r"""{"s": "\\d+\\.'\\x41\\u12""" + '\ufffd"}'),
    mended('{"s": "say "hi" to "Al""}', r'{"s": "say \"hi\" to \"Al\""}'),
    mended("""{'s': 'it's "so"', "b": True, "maybe": None}""", r"""{"s": "it's \"so\"", "b": true, "maybe": null}"""),
    mended('{"numbers": [1, 2,],}', '{"numbers": [1, 2]}'),
    mended('{"s": "a"\n"n": 1}', '{"s": "a",\n"n": 1}'),
    mended('{"n": "1", "b": "False", "numbers": "[1.5]"}', '{"n": 1, "b": false, "numbers": [1.5]}'),
    mended('{"s": 1.50, "path": {"a": [1]}}', r'{"s": "1.50", "path": "{\"a\": [1]}"}'),
    mended('{"o": {"k": ["1"], "zip": 12}, "level": 2}', '{"o": {"k": [1], "zip": "12"}, "level": "2"}'),
    *(mended(same, same) for same in ('{"n": "many", "either": "1", "any": "1", "s": null}', '{"n": 7 8}')),
    case(
        XML,
        xml("f", s='\n"1"</function>\n', b="True", o="{'k': ['1']}", maybe="None", nullable="null"),
        called(("f", r'{"s": "\n\"1\"</function>\n", "b": true, "o": {"k": [1]}, "maybe": null, "nullable": null}')),
    ),
    case(
        XML,
        xml("f", n="many", maybe=1, either=2, level=1, any="[1]", broken=1, new=1),
        called(("f", '{"n": "many", "maybe": "1", "either": 2, "level": "1", "any": [1], "broken": 1, "new": "1"}')),
    ),
    case(
        XML, xml("f", either="007", any='"a"', n=" 2.0"), called(("f", r'{"either": "007", "any": "\"a\"", "n": 2.0}'))
    ),
]

NAMED = [
    case(MISTRAL, '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"n": 1}[TOOL_CALLS]g{}', called(F, G)),
    case(MISTRAL, '[TOOL_CALLS]g[ARGS][TOOL_CALLS]f[ARGS]{"n"', called(G, ("f", '{"n"'))),
    case(MISTRAL, f"[TOOL_CALLS] [{F_JSON}]", called(F)),
    *unchanged(MISTRAL, "[TOOL_CALLS]f", "[TOOL_CALLS][]", "[TOOL_CALLS]no call", "[1] [TOOL", "[TOOL_CALLS]h[ARGS]{}"),
    *all_call_f(
        FORMATS["index after the name"], '<|call|> f <|args|> {"n": 1}', '<|calls|>functions.f:3<|args|>{"n": 1}'
    ),
    *all_call_f(FORMATS["fenced"], '<|call|>function<|sep|>f\n{"n": 1}<|/call|>'),
    *unchanged(FORMATS["recipients"], "allow\n>>> g()\n>>> h {}"),
    case(PYTHON, "[f(n=1), g()]", called(F, G)),
    case(PYTHON, "<|python_start|>[ g( ) , ]<|python_end|>\n", called(G)),
    case(
        PYTHON,
        "[f(from=(1,), a=(2), c=[True, null, -.5, 1_0,], d={'k': ()})]",
        called(("f", '{"from": [1], "a": 2, "c": [true, null, -0.5, 10], "d": {"k": []}}')),
    ),
    case(
        PYTHON,
        r"""[f(a='\')]\n\x41\d', s='''it's''', c=r"\n", d='', e="print("a", 1)")]""",
        called(("f", r"""{"a": "')]\nA\\d", "s": "it's", "c": "\\n", "d": "", "e": "print(\"a\", 1)"}""")),
    ),
    case(PYTHON, "[f(n=1), g(s='cu", called(F, content=" g(s='cu")),
    *unchanged(PYTHON, "[1, 2]", "[]", "[link](url)", "[sin(x=1)]", "[f(1)]", "[f(n=x)]", "[f(n=1 2)]", "[f(n=inf)]"),
    *unchanged(PYTHON, "f(n=1) is 2"),
    case(
        BARE_KEYS,
        '<|tool_call>call:f{s:Oslo, maybe:"a",n:None}',
        called(("f", '{"s": "Oslo", "maybe": "a", "n": null}')),
    ),
]

TAGGED = [
    case(XML, f"So\n{xml('f', n=1)}\n{xml('g')}", called(F, G, content="So\n")),
    case(XML, f"So\n{function('f', n=1)}\n{function('g')}</tool_call> Done", called(F, G, content="So\n Done")),
    *all_call_f(
        XML,
        function("f", n=1),
        "<tool_call><function=f><parameter=n>1\n</function></tool_call>",
        "<tool_call><function=f><parameter=n>1</parameter></tool_call>",
        "<tool_call><function=f><parameter=n>1</parameter>",
        '<tool_call>\n  <function = "f">\n    <parameter name="n">\n      1\n    </parameter>\n  </function>',
        '<tool_call><function=f>{"n": 1}</function></tool_call>',
        F_CALL,
    ),
    case(
        XML,
        f"<tool_call><function=f><parameter=s>\na\n<parameter=n>\n1\n</parameter></function>\n{xml('g')}",
        called(("f", '{"s": "a", "n": 1}'), G),
    ),
    case(XML, "<tool_call><function=f><parameter=s>cu", called(("f", '{"s": "cu'))),
    case(XML, "<tool_call><function=g><parameter=k", called(("g", ""), content="<parameter=k")),
    case(XML, xml("f", s="<parameter=n>"), called(("f", '{"s": "<parameter=n>"}')), {"exact": True}),
    *unchanged(
        XML, "<tool_call>\n<function=f", "Write <function=f> first.", "<function=f><parameter=n>1", xml("h", n=1)
    ),
    *all_call_f(
        KEY_VALUE, "<tool_call> f<arg_key> n </arg_key><arg_value>1</tool_call>", "<tool_call>f(n=1)</tool_call>"
    ),
    case(KEY_VALUE, "So\n\n<tool_call>g</tool_call>f is next", called(G, content="So\nf is next")),
    *all_call_f(
        TYPED,
        '<｜X｜invoke name="f"><｜X｜parameter name="n">1</｜X｜parameter></｜X｜invoke>',
        '<｜X｜calls><｜X｜invoke name="f"><｜X｜parameter name="n" string="true">1</｜X｜parameter></｜X｜invoke>',
    ),
    case(
        NESTED,
        '@<invoke name="f">@<any>@<item>1@</item>@<item>@<a>x@</a>@</item>@</any>@<o>@</o>@</invoke>'.replace(
            "@", "]<]ns[>["
        ),
        called(("f", '{"any": [1, {"a": "x"}], "o": {}}')),
    ),
]

MESSAGES = [
    case(HARMONY, f"{ANALYSIS}{FINAL}Hi", Reply("Hm.", "Hi")),
    case(HARMONY, f"{ANALYSIS}<|channel|>final <|constrain|>json<|message|>{F_JSON}", Reply("Hm.", F_JSON)),
    case(HARMONY, f"{TO_F}<|start|>assistant to=functions.g<|channel|>commentary json<|message|>", called(F, G)),
    *all_call_f(HARMONY, ' to=functions.f<|channel|>analysis<|message|>{"n": 1}', TO_F.replace("functions.", "")),
    case(HARMONY, f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{TO_F}", called(F, content="Wait.")),
    case(HARMONY, f"<|channel|>analysis<|message|>Hm.{FINAL}Hi", Reply("Hm.", "Hi")),
    case(HARMONY, f"{ANALYSIS}<|channel|>fin", Reply("Hm.", "<|channel|>fin")),
    case(HARMONY, f"Hm.<|end|><|start|>assistant{FINAL}Hi", Reply("Hm.", "Hi"), OPEN),
    *unchanged(HARMONY, "Hi", "to be", "<|channel|>analysis to=python<|message|>1", "<|channel|>final a b c"),
]

CASES = [*REASONING, *OBJECTS, *VALUES, *NAMED, *TAGGED, *MESSAGES]
