"""Small chat templates, each with a way of writing calls or a trait that published ones have."""

_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_AS_TEXT = "{{ value if value is string else value | tojson }}"


def template(call, before="", after="", between="", reasoning=THINK, content="{{ m.content or '' }}", check=""):
    """`call` is for each call, with its `name` and `arguments`. `check` is for each message `m`."""
    calls = (
        "{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}"
        "{% set name, arguments = c.function.name, c.function.arguments %}" + call
        + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + after + "{% endif %}"
    )  # fmt: skip
    turn = "{% if m.role == 'assistant' %}" + reasoning + content + calls + "{% else %}{{ m.content }}{% endif %}"
    source = (
        _TOOLS + "{% for m in messages %}" + check + "<|im_start|>{{ m.role }}\n" + turn + "<|im_end|>\n{% endfor %}"
    )
    return (source + _PROMPT).replace("%}\n", "%}{{ '\\n' }}")  # Jinja would trim that line break


def _each(argument, separator=""):
    between = "{% if not loop.last %}" + separator + "{% endif %}"
    return "{% for key, value in arguments.items() %}" + argument + between + "{% endfor %}"


OBJECT = '{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}'
HERMES = f"<tool_call>\n{OBJECT}\n</tool_call>"
_BARE = (
    "{% macro bare(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, i in v.items() %}{{ k }}:{{ bare(i) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for i in v %}{{ bare(i) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
CALL_TEMPLATES = {
    "objects": template(HERMES, between="\n"),
    "a list of objects": template(OBJECT, "<calls>[", "]</calls>", ", ", reasoning=""),
    "one bare object": template(
        OBJECT.replace('"arguments"', '"parameters"'),
        content="{{ m.content if not m.tool_calls }}",
        check="{{ raise_exception('one call') if (m.tool_calls or []) | length > 1 }}",
    ),
    "name first": template("[CALLS]{{ name }}[ARGS]{{ arguments | tojson }}"),
    "name and index": template(
        "<|use|>functions.{{ name }}:{{ loop.index0 }}<|args|>{{ arguments | tojson }}<|/use|>",
        "<|uses|>",
        "<|/uses|>",
    ),
    "fenced": template("<|use|>{{ name }}\n```json\n{{ arguments | tojson }}\n```<|/use|>", between="\n"),
    "arguments as text": template('<tool_call>{"name": "{{ name }}", "arguments": {{ "" + arguments }}}</tool_call>'),
    "python": template(
        "{{ name }}(" + _each("{{ key }}={{ value | tojson }}", ", ") + ")", "<|uses|>[", "]<|/uses|>", ", "
    ),
    "bare keys": _BARE + template("<|use|>call:{{ name }}{{ bare(arguments) }}<|/use|>"),
    "tagged": template(
        "<tool_call>\n<function={{ name }}>\n"
        + _each("<parameter={{ key }}>\n" + _AS_TEXT + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
    ),
    "keys and values": template(
        "<tool_call>{{ name }}" + _each("<key>{{ key }}</key><value>" + _AS_TEXT + "</value>") + "</tool_call>"
    ),
    "typed tags": template(
        '<invoke name="{{ name }}">\n'
        + _each('<arg name="{{ key }}" string="{{ (value is string) | tojson }}">' + _AS_TEXT + "</arg>\n")
        + "</invoke>\n",
        "<calls>\n",
        "</calls>",
    ),
    "wrapped content": template(
        OBJECT,
        "<|act|>[",
        "]<|/act|>",
        ", ",
        reasoning="{% if m.reasoning_content %}<|plan|>{{ m.reasoning_content }}<|/plan|>{% endif %}",
        content="{% if m.content %}<|text|>{{ m.content }}<|/text|>{% endif %}",
    ),
}


def _refusing(condition):
    return template(HERMES, check="{{ raise_exception('no') if " + condition + " }}")


_BEFORE = "(loop.previtem or {}).role"
_EVERY_TURN = "{% for m in messages %}<|im_start|>{{ m.role }}\nCONTENT<|im_end|>\n{% endfor %}" + _PROMPT
TRAIT_TEMPLATES = {
    "refuses a late system message": _refusing("m.role == 'system' and not loop.first"),
    "refuses any system message": _refusing("m.role == 'system'"),
    "refuses two calls": CALL_TEMPLATES["one bare object"],
    "refuses a user after a result": _refusing(f"m.role == 'user' and {_BEFORE} == 'tool'"),
    "refuses a role twice": _refusing(f"m.role != 'tool' and m.role == {_BEFORE}"),
    "refuses long ids": _refusing("m.role == 'tool' and m.tool_call_id | length != 9"),
    "refuses no content": _refusing("m.role == 'assistant' and not m.content and not m.tool_calls"),
    "demands reasoning": _refusing("m.role == 'assistant' and m.reasoning_content is undefined"),
    "drops a late system message": template(HERMES).replace(
        "in messages %}", "in messages if m.role != 'system' or m == messages[0] %}"
    ),
    "drops calls": _TOOLS + _EVERY_TURN.replace("CONTENT", "{{ m.content }}"),
    "knows no tools": _EVERY_TURN.replace("CONTENT", "{{ m.content }}"),
    "prints a system message's parts": _EVERY_TURN.replace(
        "CONTENT",
        "{% if m.role == 'system' %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text }}{% endfor %}{% endif %}",
    ),
    "shows the last turn alone": "Question: {{ messages[-1].content }}\nAnswer:",
    "shows parameters by name and type": template(HERMES).replace(
        "{{ tools | tojson }}",
        "{% for t in tools %}{{ t.function.name }}: {{ t.function.description }}"
        "{% for k, p in t.function.parameters.properties.items() %} {{ k }} ({{ p.type }}){% endfor %}{% endfor %}",
    ),
    "reads arguments with from_json": template(
        "<tool_call>{{ name }} {{ arguments | from_json | tojson }}</tool_call>"
    ),
}
