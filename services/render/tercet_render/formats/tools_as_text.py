"""Tools, calls and results as plain text, for templates that know nothing of them. Messages are normalized ones."""

import json
from typing import Any, NamedTuple

from tercet.v1.render_pb2 import TOOL_CHOICE_NAMED, TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED, ToolChoice
from tercet_render.messages import Message, text_part

_Call = tuple[str, dict[str, Any]]


class ToolStyle(NamedTuple):
    choice: ToolChoice.ValueType
    parser: str
    tool_name: str


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _qwen3_coder(name: str, arguments: dict[str, Any]) -> str:
    parameters = "".join(
        f"<parameter={key}>\n{value if isinstance(value, str) else _json(value)}\n</parameter>\n"
        for key, value in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def _write(calls: list[_Call], style: ToolStyle) -> str:
    """In the syntax that the reply is to have, since a model imitates its earlier turns."""
    match "" if style.choice in (TOOL_CHOICE_REQUIRED, TOOL_CHOICE_NAMED) else style.parser:
        case "hermes":
            objects = (_json({"name": name, "arguments": arguments}) for name, arguments in calls)
            return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects)
        case "qwen3_coder" | "qwen3_xml":
            return "\n".join(_qwen3_coder(*call) for call in calls)
        case "llama3_json":
            return "; ".join(_json({"name": name, "parameters": arguments}) for name, arguments in calls)
        case "mistral":
            return "[TOOL_CALLS]" + _json([{"name": name, "arguments": arguments} for name, arguments in calls])
        case "pythonic":
            written = (f"{name}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})" for name, arguments in calls)
            return f"[{', '.join(written)}]"
    return _json([{"name": name, "parameters": arguments} for name, arguments in calls])


def _description(tools: list[dict[str, Any]], style: ToolStyle) -> str:
    functions = [tool.get("function", tool) for tool in tools]
    if style.choice == TOOL_CHOICE_NONE:  # a small model would repeat an instruction rather than follow it
        return "\n".join(["For reference, these functions exist:", *map(_json, functions)])
    example = _write([("function_name", {"argument_name": "value"})], style)
    if style.choice == TOOL_CHOICE_NAMED:
        functions = [function for function in functions if function.get("name") == style.tool_name]
        rule = f"Call {style.tool_name} now: reply only with its arguments, as a JSON object."
    elif style.choice == TOOL_CHOICE_REQUIRED:
        rule = f"Call one or more of them now: reply only with a JSON array of this form:\n{example}"
    else:
        rule = f"To call a function, reply in this form:\n{example}\nIf none is needed, answer in plain text."
    return "\n".join(["You can call these functions:", *map(_json, functions), "", rule])


def describe(turns: list[Message], tools: list[dict[str, Any]], style: ToolStyle, *, has_system: bool) -> list[Message]:
    """Add the tools to the system text, or to the first message if the template shows none."""
    text = _description(tools, style)
    first, *rest = turns
    if first["role"] in ("system", "developer") and has_system:
        parts = list(first["content"])  # of which Gemma's template shows only the first
        own = parts.pop()["text"] + "\n" if parts and "text" in parts[-1] else ""
        return [first | {"content": [*parts, text_part(f"{own}\n{text}")]}, *rest]
    if has_system:
        return [{"role": "system", "content": [text_part(text)]}, *turns]
    place = next((index for index, turn in enumerate(turns) if turn["role"] == "user"), 0)
    told = turns[place] | {"content": [text_part(f"{text}\n"), *turns[place]["content"]]}
    return [*turns[:place], told, *turns[place + 1 :]]


def rewrite_history(turns: list[Message], style: ToolStyle) -> list[Message]:
    """Calls join the assistant's text. Results, and what the user says next, become one turn, so roles alternate.

    Where the reply cannot be a call, none is shown for the model to imitate: each result names its call instead, and
    joins the question that it answers.
    """
    result: list[Message] = []
    names: dict[str, str] = {}
    results: list[Message] | None = None
    for turn in turns:
        if turn["role"] == "tool" and names:
            if results is None:
                results = list(result.pop()["content"]) if result and result[-1]["role"] == "user" else []
                result.append({"role": "user", "content": results})
            name = names.get(str(turn.get("tool_call_id")), "The function")
            results += [text_part(f"{name} returned:"), *turn["content"]]
            continue
        if turn["role"] == "user" and results is not None:
            results += turn["content"]
        elif calls := turn.get("tool_calls"):
            made = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            said = [part for part in turn["content"] if part.get("text") != ""]
            shown = style.choice != TOOL_CHOICE_NONE
            for call, (name, arguments) in zip(calls, made, strict=True):
                names[str(call.get("id"))] = name if shown else f"{name} with {_json(arguments)}"
            if shown or said:
                result.append(turn | {"content": [*said, text_part(_write(made, style))] if shown else said})
        else:
            result.append(turn)
        results = None
    return result
