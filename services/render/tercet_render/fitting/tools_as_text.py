"""Tools, calls and results as text, for formats that do not show them. Messages are normalized ones."""

import json
from typing import Any

from tercet.replies.reply import Call
from tercet.replies.writer import write_calls
from tercet_render.fitting import call_ids
from tercet_render.fitting.rewrites import Context, join, labelled
from tercet_render.fitting.samples import Tool
from tercet_render.messages import INSTRUCTING, Message, is_empty, parsed_arguments, text_part

_WHEN_TO_ANSWER = "If no function is needed, or one has returned what you need, answer the user in plain text."
_EXAMPLE = Call("function_name", '{"argument_name": "value"}')


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _call(call: Message) -> Call:
    arguments = parsed_arguments(call)
    return Call(call["function"]["name"], _json(arguments if isinstance(arguments, dict) else {"arguments": arguments}))


def describe(turns: list[Message], tools: list[Tool], context: Context) -> list[Message]:
    """Adds `tools` to the system text, with how to call. With no `tools`, the format lists them itself."""
    functions = [_json(tool.get("function", tool)) for tool in tools]
    if context.may_call:
        example = write_calls(context.reply_format.calls[0], [_EXAMPLE])
        listing = ["You can call these functions:", *functions, ""] if tools else []
        rule = ["To call a function, reply in this form:", example, _WHEN_TO_ANSWER]
        text = "\n".join(listing + rule)
    else:  # a small model would repeat an instruction rather than follow it
        text = "\n".join(["For reference, these functions exist:", *functions])
    first, *rest = turns
    if first["role"] in INSTRUCTING:
        return [first | {"content": join([first["content"], [text_part(text)]])}, *rest]
    return [{"role": "system", "content": [text_part(text)]}, *turns]


def calls_as_text(turns: list[Message], context: Context) -> list[Message]:
    """In the form that the reply is to have, since a model imitates its earlier turns."""
    fitted = []
    for turn in turns:
        if calls := turn.get("tool_calls"):
            written = write_calls(context.reply_format.calls[0], list(map(_call, calls)))
            turn = {key: value for key, value in turn.items() if key != "tool_calls"}
            turn["content"] = join([turn["content"], [text_part(written)]], "\n")
        fitted.append(turn)
    return fitted


def label_results(turns: list[Message], *, with_arguments: bool) -> list[Message]:
    """Each result begins by naming its call."""
    calls, fitted = call_ids.answered_calls(turns), []
    for place, turn in enumerate(turns):
        if turn["role"] == "tool":
            name, arguments = _call(calls[place]) if place in calls else (turn.get("name") or "A function", "")
            label = f"{name} with {arguments} returned:" if with_arguments and arguments else f"{name} returned:"
            turn = turn | {"content": labelled(label, turn["content"])}
        fitted.append(turn)
    return fitted


def calls_and_results_as_text(turns: list[Message], context: Context) -> list[Message]:
    """Results, and what the user says next, become one user's turn.

    Where the reply cannot be a call, an answered call is not shown for the model to imitate: its result names it
    instead, and joins the question that it answers.
    """
    turns = label_results(turns, with_arguments=not context.may_call)
    if not context.may_call:
        turns = _without_answered_calls(turns)
    runs: list[list[Message]] = []
    for turn in calls_as_text(turns, context):
        before = runs[-1][-1]["role"] if runs else None
        if {before, turn["role"]} not in ({"tool"}, {"tool", "user"}):
            runs.append([])
        runs[-1].append(turn)
    return [
        {"role": "user", "content": join([turn["content"] for turn in run], "\n")}
        if len(run) > 1 or run[0]["role"] == "tool"
        else run[0]
        for run in runs
    ]


def _without_answered_calls(turns: list[Message]) -> list[Message]:
    answered, fitted = {call["id"] for call in call_ids.answered_calls(turns).values()}, []
    for turn in turns:
        if "tool_calls" not in turn:
            fitted.append(turn)
        elif unanswered := [call for call in turn["tool_calls"] if call["id"] not in answered]:
            fitted.append(turn | {"tool_calls": unanswered})
        elif not is_empty(turn):
            fitted.append({key: value for key, value in turn.items() if key != "tool_calls"})
    return fitted
