"""Rewrites of a history, each for one thing that some formats refuse or drop.

Each takes normalized messages with unique call ids, and changes only the turns that have its trait. What it makes of a
turn depends on no later answer, so that the prompt of one request stays a prefix of the next one's.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tercet.v1.reply_format_pb2 import ReplyFormat
from tercet_render.fitting import call_ids
from tercet_render.fitting.traits import Traits
from tercet_render.messages import INSTRUCTING, REASONING_KEYS, Message, is_empty, text_part

_EMPTY, _NO_RESULT = "(empty)", "(no result)"
_GO_ON, _NOTED = "Continue.", "OK."


class Context(NamedTuple):
    traits: Traits
    reply_format: ReplyFormat
    may_call: bool  # the reply may be a call
    opens_reply: bool  # `add_generation_prompt`


Rewrite = Callable[[list[Message], Context], list[Message]]


def join(contents: Sequence[list[Message]], separator: str = "\n\n") -> list[Message]:
    """As one content, in which adjacent texts are one part."""
    parts = [part for content in contents for part in _with_texts_joined(content, "\n") if part.get("text") != ""]
    return _with_texts_joined(parts, separator)


def _with_texts_joined(parts: list[Message], separator: str) -> list[Message]:
    joined: list[Message] = []
    for is_text, run in itertools.groupby(parts, lambda part: "text" in part):
        alike = list(run)
        joined += [text_part(separator.join(part["text"] for part in alike))] if is_text else alike
    return joined


def labelled(label: str, content: list[Message]) -> list[Message]:
    return join([[text_part(label)], content], "\n")


def _merged(run: list[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    merged = {key: value for turn in run for key, value in turn.items()}
    if thoughts := [turn["reasoning"] for turn in run if turn.get("reasoning")]:
        merged |= dict.fromkeys(REASONING_KEYS, "\n\n".join(thoughts))
    return merged | {"content": join([turn["content"] for turn in run])}


def _merge_where(turns: list[Message], joins: Callable[[Message, Message], bool]) -> list[Message]:
    runs: list[list[Message]] = []
    for turn in turns:
        if not (runs and joins(runs[-1][-1], turn)):
            runs.append([])
        runs[-1].append(turn)
    return list(map(_merged, runs))


def _filler(role: str, text: str, place: int) -> Message:
    # The place makes it unlike the others, for templates that find the last user's turn by comparing messages.
    return {"role": role, "content": [text_part(text)], "place": place}


def _num_leading_instructions(turns: list[Message]) -> int:
    return next((place for place, turn in enumerate(turns) if turn["role"] not in INSTRUCTING), len(turns))


def developer_as_system(turns: list[Message], context: Context) -> list[Message]:
    return [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]


def drop_empty_turns(turns: list[Message], context: Context) -> list[Message]:
    """A user's empty turn stays, with a text that says so, as does a reply that is left open."""
    fitted = []
    for place, turn in enumerate(turns):
        left_open = place == len(turns) - 1 and not context.opens_reply
        if not is_empty(turn) or turn["role"] == "tool" or "tool_calls" in turn or left_open:
            fitted.append(turn)
        elif turn["role"] == "user":
            fitted.append(turn | {"content": [text_part(_EMPTY)]})
    return fitted or turns


def fill_empty_results(turns: list[Message], context: Context) -> list[Message]:
    filled = {"content": [text_part(_EMPTY)]}
    return [turn | filled if turn["role"] == "tool" and is_empty(turn) else turn for turn in turns]


def pair_results(turns: list[Message], context: Context) -> list[Message]:
    """Each call gets one result, right after its turn and in order. One that answers no call becomes a user's text."""
    found, results = call_ids.find_calls(turns), defaultdict(list)
    for place, answered in found.items():
        results[answered].append(turns[place])
    fitted = []
    for place, turn in enumerate(turns):
        if turn["role"] != "tool":
            fitted.append(turn)
        elif place not in found:
            label = f"{turn.get('name') or 'A function'} returned:"
            fitted.append({"role": "user", "content": labelled(label, turn["content"])})
        if place == len(turns) - 1 and not context.opens_reply:
            break
        for number, call in enumerate(turn.get("tool_calls", ())):
            missing = {"role": "tool", "tool_call_id": call["id"], "content": [text_part(_NO_RESULT)]}
            fitted.append(_merged(results[place, number] or [missing]))
    return fitted


def name_results(turns: list[Message], context: Context) -> list[Message]:
    names = {place: call["function"]["name"] for place, call in call_ids.answered_calls(turns).items()}
    return [{"name": names[place]} | turn if place in names else turn for place, turn in enumerate(turns)]


def type_calls(turns: list[Message], context: Context) -> list[Message]:
    typed = {"type": "function"}
    return [
        turn | {"tool_calls": [call | typed for call in turn["tool_calls"]]} if "tool_calls" in turn else turn
        for turn in turns
    ]


def shorten_ids(turns: list[Message], context: Context) -> list[Message]:
    """To nine letters or digits, as Mistral's formats ask."""

    def short(call: Message, number: int) -> str:
        return str(call["id"]) if call_ids.SHORT_ID.fullmatch(call["id"]) else f"id{number:07}"

    return call_ids.rename(turns, short)


def put_names_in_ids(turns: list[Message], context: Context) -> list[Message]:
    return call_ids.rename(turns, lambda call, number: f"functions.{call['function']['name']}:{number}")


def merge_first_instructions(turns: list[Message], context: Context) -> list[Message]:
    if (count := _num_leading_instructions(turns)) < 2:
        return turns
    return [_merged(turns[:count]) | {"role": turns[0]["role"]}, *turns[count:]]


def inline_late_instructions(turns: list[Message], context: Context) -> list[Message]:
    """Each stays in its place as a user's turn, or joins the result before it if that turn would change the prefix."""
    start = _num_leading_instructions(turns)
    runs = [[turn] for turn in turns[:start]]
    for turn in turns[start:]:
        if turn["role"] not in INSTRUCTING:
            runs.append([turn])
            continue
        content = labelled("System message:", turn["content"])
        if runs[-1][0]["role"] == "tool" and not context.traits.user_turn_keeps_prefix:
            runs[-1].append({"content": content})
        else:
            runs.append([{"role": "user", "content": content}])
    return list(map(_merged, runs))


def inline_first_instructions(turns: list[Message], context: Context) -> list[Message]:
    if not (count := _num_leading_instructions(turns)):
        return turns
    count += count < len(turns) and turns[count]["role"] == "user"
    return [_merged(turns[:count]) | {"role": "user"}, *turns[count:]]


def merge_assistants(turns: list[Message], context: Context) -> list[Message]:
    return _merge_where(turns, lambda a, b: a["role"] == b["role"] == "assistant" and "tool_calls" not in a)


def merge_users(turns: list[Message], context: Context) -> list[Message]:
    return _merge_where(turns, lambda a, b: a["role"] == b["role"] == "user")


def split_calls(turns: list[Message], context: Context) -> list[Message]:
    """A turn for each call, followed by its result."""
    several = {place for place, turn in enumerate(turns) if len(turn.get("tool_calls", ())) > 1}
    moved = {place: answered for place, answered in call_ids.find_calls(turns).items() if answered[0] in several}
    results = defaultdict(list)
    for place, answered in moved.items():
        results[answered].append(turns[place])
    fitted = []
    for place, turn in enumerate(turns):
        if place in several:
            for number, call in enumerate(turn["tool_calls"]):
                rest = {"role": "assistant", "content": []} if number else turn
                fitted += [rest | {"tool_calls": [call]}, *results[place, number]]
        elif place not in moved:
            fitted.append(turn)
    return fitted


def separate_text_from_calls(turns: list[Message], context: Context) -> list[Message]:
    """The reasoning stays with the calls, since templates show it there or nowhere."""
    fitted = []
    for turn in turns:
        if "tool_calls" in turn and not is_empty(turn):
            fitted += [{"role": "assistant", "content": turn["content"]}, turn | {"content": []}]
        else:
            fitted.append(turn)
    return fitted


def open_with_user(turns: list[Message], context: Context) -> list[Message]:
    count = _num_leading_instructions(turns)
    if count < len(turns) and turns[count]["role"] == "user":
        return turns
    return [*turns[:count], _filler("user", _GO_ON, count), *turns[count:]]


def _insert_between(turns: list[Message], roles: tuple[str, str], role: str, text: str) -> list[Message]:
    fitted = turns[:1]
    for before, turn in itertools.pairwise(turns):
        if (before["role"], turn["role"]) == roles:
            fitted.append(_filler(role, text, len(fitted)))
        fitted.append(turn)
    return fitted


def answer_results(turns: list[Message], context: Context) -> list[Message]:
    return _insert_between(turns, ("tool", "user"), "assistant", _NOTED)


def separate_assistants(turns: list[Message], context: Context) -> list[Message]:
    return _insert_between(turns, ("assistant", "assistant"), "user", _GO_ON)


def close_with_user(turns: list[Message], context: Context) -> list[Message]:
    if context.opens_reply and turns[-1]["role"] == "assistant":
        return [*turns, _filler("user", _GO_ON, len(turns))]
    return turns


def as_one_message(turns: list[Message], context: Context) -> list[Message]:
    """For a format that shows a single turn. Calls and results must be text already."""
    said, left_open = (
        (turns[:-1], turns[-1:]) if turns[-1]["role"] == "assistant" and not context.opens_reply else (turns, [])
    )
    if len(said) < 2 and all(turn["role"] == "user" for turn in said):
        return turns
    content = join([labelled(f"{turn['role'].capitalize()}:", turn["content"]) for turn in said])
    return [{"role": "user", "content": content}, *left_open]


def join_texts(turns: list[Message], context: Context) -> list[Message]:
    return [turn | {"content": _with_texts_joined(turn["content"], "\n")} for turn in turns]
