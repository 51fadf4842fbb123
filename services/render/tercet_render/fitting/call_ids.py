"""Which call each result answers, and ids of the forms that prompt formats need. Messages are normalized ones."""

import itertools
import re
from collections import defaultdict, deque
from collections.abc import Callable

from tercet_render.messages import Message

SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


def make_unique(turns: list[Message]) -> list[Message]:
    """Gives each call an id of its own, and each result that of its call. An id that serves already is kept.

    A result with no id, or after calls with none, answers the first unanswered call of its name, or else of any.
    """
    taken: set[str] = set()
    fresh = (call_id for number in itertools.count() if (call_id := f"auto{number:05}") not in taken)
    by_id: dict[str, deque[str]] = {}
    by_name: defaultdict[str | None, deque[str]] = defaultdict(deque)
    answered: set[str] = set()
    had_ids, fitted = True, []
    for turn in turns:
        if calls := turn.get("tool_calls"):
            own: defaultdict[str, deque[str]] = defaultdict(deque)
            by_name, had_ids, renamed = defaultdict(deque), all(call.get("id") for call in calls), []
            for call in calls:
                taken.add(call_id := call["id"] if call.get("id") and call["id"] not in taken else next(fresh))
                for queue in own[call.get("id") or call_id], by_name[call["function"]["name"]], by_name[None]:
                    queue.append(call_id)
                renamed.append(call | {"id": call_id})
            by_id |= own
            turn = turn | {"tool_calls": renamed}
        elif turn["role"] == "tool":
            found = None
            if queue := by_id.get(turn.get("tool_call_id", ""), deque()):
                found = queue.popleft() if len(queue) > 1 else queue[0]
            elif not (had_ids and turn.get("tool_call_id")):
                found = _unanswered(by_name[turn.get("name")], answered) or _unanswered(by_name[None], answered)
            if found:
                answered.add(found)
                turn = turn | {"tool_call_id": found}
        fitted.append(turn)
    return fitted


def _unanswered(queue: deque[str], answered: set[str]) -> str | None:
    while queue and queue[0] in answered:
        queue.popleft()
    return queue[0] if queue else None


def find_calls(turns: list[Message]) -> dict[int, tuple[int, int]]:
    """By each result's place: that of the turn that called for it, and the call's number in that turn."""
    places: dict[str, tuple[int, int]] = {}
    found = {}
    for place, turn in enumerate(turns):
        places |= {call["id"]: (place, number) for number, call in enumerate(turn.get("tool_calls", ()))}
        if turn["role"] == "tool" and turn.get("tool_call_id") in places:
            found[place] = places[turn["tool_call_id"]]
    return found


def answered_calls(turns: list[Message]) -> dict[int, Message]:
    """By each result's place."""
    return {place: turns[at]["tool_calls"][number] for place, (at, number) in find_calls(turns).items()}


def in_call_order(turns: list[Message]) -> bool:
    """Whether a reader who sees no ids would take each result for that of its own call."""
    found, latest, count = find_calls(turns), 0, 0
    for place, turn in enumerate(turns):
        if "tool_calls" in turn:
            latest, count = place, 0
        elif turn["role"] == "tool":
            if place in found and found[place] != (latest, min(count, len(turns[latest]["tool_calls"]) - 1)):
                return False
            count += 1
    return True


def rename(turns: list[Message], new_id: Callable[[Message, int], str]) -> list[Message]:
    """`new_id` is given each call, and its number in the whole history."""
    ids: dict[str, str] = {}
    fitted = []
    for turn in turns:
        if calls := turn.get("tool_calls"):
            ids |= {call["id"]: new_id(call, number) for number, call in enumerate(calls, len(ids))}
            turn = turn | {"tool_calls": [call | {"id": ids[call["id"]]} for call in calls]}
        elif turn.get("tool_call_id") in ids:
            turn = turn | {"tool_call_id": ids[turn["tool_call_id"]]}
        fitted.append(turn)
    return fitted
