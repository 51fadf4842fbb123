"""Replies in every format, and what each must be parsed into."""

from tercet.v1.render_pb2 import REASONING_ENDED, REASONING_OPEN, REASONING_POSSIBLE
from tests.gateway.output.harness import Result

QWEN = {"reasoning_parser": "qwen3", "reasoning": REASONING_POSSIBLE}
R1 = {"reasoning_parser": "deepseek_r1", "reasoning": REASONING_OPEN}
MAGISTRAL = {"reasoning_parser": "mistral", "reasoning": REASONING_POSSIBLE, "tool_parser": "mistral"}
GPT_OSS = {"reasoning_parser": "openai_gptoss", "reasoning": REASONING_POSSIBLE}
HARMONY = GPT_OSS | {"tool_parser": "openai"}
HERMES, LLAMA, MISTRAL, PYTHONIC, XML = (
    {"tool_parser": name} for name in ("hermes", "llama3_json", "mistral", "pythonic", "qwen3_coder")
)
REQUIRED, NAMED = {"required": True}, {"named": "f"}

F, G = ("f", '{"n": 1}'), ("g", "{}")
F_JSON, G_JSON = '{"name": "f", "arguments": {"n": 1}}', '{"name": "g"}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
TO_F = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}'


def called(*calls, reasoning="", content=""):
    return Result(reasoning, content, calls)


def unchanged(rules, *texts):
    return [(rules, text, Result(content=text)) for text in texts]


def xml(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


CASES = [
    *unchanged({}, "", " a <think>b</think> <tool_call>\n"),
    (QWEN, "\n<think>\n a\n\nb \n</think>\n\n Hi\n", Result(" a\n\nb ", "Hi\n")),
    (QWEN, "<think>\n\n</think>\n\nHi</think>", Result("", "Hi</think>")),
    (QWEN, "<think>a<think></thi", Result("a<think></thi")),
    *unchanged(QWEN, " Hi <think>a</think>", "<thi", " \n"),
    *unchanged(QWEN | {"reasoning": REASONING_ENDED}, "<think>a</think>b"),
    (R1, "\n a\n</think>b", Result(" a", "b")),
    (R1, " <think>\na</think>b", Result("a", "b")),
    (MAGISTRAL, '[THINK]a[/THINK]b[TOOL_CALLS]f[ARGS]{"n": 1}', called(F, reasoning="a", content="b")),
    (QWEN | HERMES, f"<think><tool_call></think>\n<tool_call>{F_JSON}", called(F, reasoning="<tool_call>")),
    (HERMES, f"\n<tool_call>\n{F_JSON}\n</tool_call>\n<tool_call>{G_JSON}</tool_call>\n", called(F, G)),
    (HERMES, f"So:\n<tool_call>{F_JSON}</tool_call> Done.", called(F, content="So:\n Done.")),
    (HERMES, '<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>', called(F)),
    (HERMES, r'<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}</tool_call>', called(F)),
    (HERMES, '<tool_call>{"name": "g", "arguments": null}</tool_call>', called(G)),
    (
        HERMES,
        r'<tool_call>{"name":"f","arguments":{"s":"}\"</tool_call>\\","o":{"name":[]}}}</tool_call>',
        called(("f", r'{"s":"}\"</tool_call>\\","o":{"name":[]}}')),
    ),
    (HERMES, r'<tool_call>{"name": "\ud800\ud83e\udd89"}', called(("\ufffd🦉", "{}"))),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"s": "cu', called(("f", '{"s": "cu'))),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"n": 1</tool_call>a', called(("f", '{"n": 1'), content="a")),
    (HERMES, '<tool_call>{"name": "g", "arguments": {}, "why": 1}', called(G, content=', "why": 1}')),
    (HERMES, f"<tool_call>no<tool_call>{G_JSON}", called(G, content="<tool_call>no")),
    *unchanged(HERMES, " <tool_call>", '<tool_call>{"name": "f', "<tool_call> </tool_call>", F_JSON),
    *unchanged(HERMES, '<tool_call>{"name": 3}', '<tool_call>{"name": "f", "args": {}}</tool_call>'),
    (LLAMA, f' {{"name": "f", "parameters": {{"n": 1}}}}; {G_JSON};', called(F, G)),
    (LLAMA, '{"type": "function", "name": "f", "parameters": {"n": 1}} Done', called(F, content=" Done")),
    (LLAMA, 'So<|python_tag|>{"name": "other"}', called(("other", "{}"), content="So")),
    *unchanged(LLAMA, '{"name": "Al"}', '{"name": "f", "age": 3}', "{}", f"Try {F_JSON}", "<|python_tag|>print(1)"),
    (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "abcdefghi"}, {"name": "g"}]', called(F, G)),
    (MISTRAL, '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"n": 1}[TOOL_CALLS]g{}', called(F, G)),
    (MISTRAL, '[TOOL_CALLS]g[ARGS][TOOL_CALLS]f[ARGS]{"n"', called(G, ("f", '{"n"'))),
    (MISTRAL, f'[TOOL_CALLS][{F_JSON}, {{"na', called(F, content=', {"na')),
    *unchanged(MISTRAL, "[TOOL_CALLS]f", "[TOOL_CALLS][]", "[TOOL_CALLS]no call here", "[1] [TOOL"),
    (PYTHONIC, "[f(n=1), g()]", called(F, G)),
    (PYTHONIC, "<|python_start|>[ other( ) , ]<|python_end|>\n", called(("other", "{}"))),
    (
        PYTHONIC,
        "[f(from=(1,), a=(2), b=[True, null, -.5, 1_0,], c={'k': ()})]",
        called(("f", '{"from": [1], "a": 2, "b": [true, null, -0.5, 10], "c": {"k": []}}')),
    ),
    (
        PYTHONIC,
        r"""[f(a='\')]\n\x41\d', b='''it's''', c=r"\n", d='', e='\ud800')]""",
        called(("f", r"""{"a": "')]\nA\\d", "b": "it's", "c": "\\n", "d": "", "e": """ + '"\ufffd"}')),
    ),
    (PYTHONIC, "[f(n=1), g(s='cu", called(F, content=", g(s='cu")),
    *unchanged(PYTHONIC, "[1, 2]", "[]", "[link](url)", "[sin(x=1)]", "[f(1)]", "[f(n=x)]", "[f(n=1 2)]", "[f(n=inf)]"),
    (XML, f"So\n{xml('f', n=1)}\n{xml('g')}", called(F, G, content="So\n")),
    (
        XML,
        xml("f", s='\n"1"</function>\n', b="True", o='{"k": []}', maybe="None"),
        called(("f", r'{"s": "\n\"1\"</function>\n", "b": true, "o": {"k": []}, "maybe": null}')),
    ),
    (
        {"tool_parser": "qwen3_xml"},
        xml("f", n="many", maybe=1, either=2, level=1, any="[1]", broken=1, new=1),
        called(("f", '{"n": "many", "maybe": "1", "either": 2, "level": "1", "any": [1], "broken": 1, "new": "1"}')),
    ),
    (XML, "<tool_call><function=f><parameter=n>1\n</function></tool_call>", called(F)),
    (XML, "<tool_call><function=f><parameter=s>cu", called(("f", '{"s": "cu'))),
    (XML, "<tool_call><function=g><parameter=k", called(("g", ""), content="<parameter=k")),
    *unchanged(XML, "<tool_call>\n<function=f", "<function=f></function>", f"<tool_call>{F_JSON}</tool_call>"),
    (REQUIRED, ' [ {"name": "f", "parameters": {"n": 1}} ,\n{"parameters": {}, "name": "g"} ] ', called(F, G)),
    (QWEN | REQUIRED, f"<think>a</think>\n[{F_JSON}]", called(F, reasoning="a")),
    *unchanged(REQUIRED, '[{"name": "f', "[]"),
    (QWEN | NAMED, '<think>a</think> {"n": 1}\n', called(F, reasoning="a")),
    (QWEN | NAMED, "<think>a", Result("a")),
    (NAMED, ' {"n"', called(("f", '{"n"'))),
    (HARMONY, f"{ANALYSIS}{FINAL}Hi<|return|>", Result("Hm.", "Hi")),
    (HARMONY, f"{ANALYSIS}{TO_F}", called(F, reasoning="Hm.")),
    (HARMONY, f"{TO_F}<|call|><|start|>assistant to=functions.g<|channel|>commentary json<|message|>", called(F, G)),
    (HARMONY, ' to=functions.f<|channel|>analysis<|message|>{"n": 1}', called(F)),
    (HARMONY, f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{TO_F}", called(F, content="Wait.")),
    (HARMONY, f"<|channel|>analysis<|message|>Hm.{FINAL}Hi", Result("Hm.", "Hi")),
    (HARMONY, f"{ANALYSIS}<|channel|>fin", Result("Hm.", "<|start|>assistant<|channel|>fin")),
    (HARMONY | {"reasoning": REASONING_OPEN}, f"Hm.<|end|><|start|>assistant{FINAL}Hi", Result("Hm.", "Hi")),
    (HARMONY | {"reasoning_parser": ""}, f"{ANALYSIS}{FINAL}Hi", Result("Hm.", "Hi")),
    *unchanged(HARMONY | {"reasoning": REASONING_ENDED}, " to=functions.f"),
    *unchanged(HARMONY, "Hi", "to be", "<|channel|>analysis to=python<|message|>1<|call|>", "<|channel|>final a b c"),
    *unchanged(GPT_OSS, TO_F),
    (GPT_OSS | NAMED, f'{ANALYSIS}{FINAL}{{"n": 1}}<|return|>', called(F, reasoning="Hm.")),
    (GPT_OSS | REQUIRED, f"{ANALYSIS}{FINAL}[{F_JSON}]", called(F, reasoning="Hm.")),
]
