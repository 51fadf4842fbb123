"""Chooses the fewest rewrites under which a format shows a history whole, by trying them on the history's outline."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from tercet.runtime.errors import InvalidRequest
from tercet.v1.render_pb2 import TOOL_CHOICE_NONE
from tercet.v1.reply_format_pb2 import ReplyFormat
from tercet_render.fitting import call_ids, rewrites, samples, tools_as_text
from tercet_render.fitting.outline import Outline, Sample
from tercet_render.fitting.rewrites import Context, Rewrite
from tercet_render.fitting.samples import Render, Tool
from tercet_render.fitting.tools import choose_forms
from tercet_render.fitting.traits import Traits
from tercet_render.messages import INSTRUCTING, Chat, Message, is_empty, media_parts

_ORDER: tuple[Rewrite, ...] = (
    rewrites.developer_as_system,
    rewrites.drop_empty_turns,
    rewrites.fill_empty_results,
    rewrites.pair_results,
    rewrites.name_results,
    rewrites.type_calls,
    rewrites.shorten_ids,
    rewrites.put_names_in_ids,
    rewrites.merge_first_instructions,
    rewrites.inline_late_instructions,
    rewrites.inline_first_instructions,
    rewrites.merge_assistants,
    rewrites.split_calls,
    rewrites.separate_text_from_calls,
    tools_as_text.calls_as_text,
    tools_as_text.calls_and_results_as_text,
    rewrites.as_one_message,
    rewrites.merge_users,
    rewrites.open_with_user,
    rewrites.answer_results,
    rewrites.separate_assistants,
    rewrites.close_with_user,
    rewrites.join_texts,
)
"""The order in which rewrites are applied. Later ones mend what earlier ones leave, such as two users in a row."""

_AS_TEXT = (tools_as_text.calls_as_text, tools_as_text.calls_and_results_as_text)
_FOR_OWN_CALLS = {rewrites.split_calls, rewrites.separate_text_from_calls}
_LAST_RESORT = frozenset({tools_as_text.calls_and_results_as_text, rewrites.as_one_message, rewrites.join_texts})
_STRICT = frozenset(_ORDER) - {
    *_AS_TEXT,
    rewrites.as_one_message,
    rewrites.inline_first_instructions,
    rewrites.put_names_in_ids,
}
_ROLES = {*INSTRUCTING, "user", "assistant", "tool"}
_MAX_REMEMBERED = 256

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Fit:
    """How one request is to be rewritten. It depends on no text, so it also applies once texts are masked."""

    context: Context
    lists_tools: bool = False  # in the system text
    explains_calls: bool = False  # the same
    steps: frozenset[Rewrite] = frozenset()

    def apply(self, turns: list[Message], tools: list[Tool]) -> tuple[list[Message], list[Tool]]:
        if self.lists_tools or self.explains_calls:
            turns = tools_as_text.describe(turns, tools if self.lists_tools else [], self.context)
        media = _media(turns)
        for rewrite in filter(self.steps.__contains__, _ORDER):
            fitted = rewrite(turns, self.context)
            # Media are put into the prompt in the request's order, so results that hold some cannot change places.
            in_order = not media or _media(fitted) == media
            turns = fitted if in_order else tools_as_text.label_results(turns, with_arguments=True)
        # A format that shows tools, though not these, would show them twice, or fail on them.
        traits = self.context.traits
        return turns, [] if self.lists_tools and (traits.shows_tools or not traits.takes_tools) else tools


def _media(turns: list[Message]) -> list[int]:
    return list(map(id, media_parts(turns)))


class Prepared(NamedTuple):
    """The turns and tools that `fit` is to be applied to."""

    turns: list[Message]
    tools: list[Tool]
    fit: Fit


class Fitter:
    """For one format. Safe to share among threads."""

    def __init__(self, render: Render, reply_format: ReplyFormat, *, may_omit: bool = False) -> None:
        """`may_omit`: the caller wrote the format, so what it leaves out in every form is left out on purpose."""
        self._may_omit = may_omit
        self._render, self._reply_format, self._traits = render, reply_format, Traits(render)
        self._remembered: dict[bytes, Any] = {}

    def fit(self, chat: Chat, turns: list[Message], tools: list[Tool]) -> tuple[list[Message], list[Tool]]:
        turns, tools, fit = self.prepare(chat, turns, tools)
        return fit.apply(turns, tools)

    def prepare(self, chat: Chat, turns: list[Message], tools: list[Tool], *, own_calls: bool = True) -> Prepared:
        """Without `own_calls`, calls are written as text even if the format could show them."""
        opens_reply = chat.add_generation_prompt and not chat.continue_final_message
        fit = Fit(Context(self._traits, self._reply_format, chat.tool_choice != TOOL_CHOICE_NONE, opens_reply))
        if not turns or any(turn["role"] not in _ROLES for turn in turns) or not self._traits.is_chat:
            return Prepared(turns, tools, fit)
        if tools:
            tools, fit = self._fit_tools(tools, fit)
        turns = call_ids.make_unique(turns)
        outline = Outline(turns, continues=chat.continue_final_message)
        key = [outline.shapes, bool(tools), own_calls, fit.lists_tools, fit.context.may_call, opens_reply]
        steps, lost = self._remember(key, lambda: self._search(Sample(outline), fit, bool(tools), own_calls))
        if lost is not None:
            place = outline.places[lost]
            problem = f"This model's prompt has no place for messages[{place}] (role {turns[place]['role']})"
            raise InvalidRequest(f"{problem}, in any form; send a shorter conversation.", param="messages")
        return Prepared(turns, tools, replace(fit, steps=steps))

    def _fit_tools(self, tools: list[Tool], fit: Fit) -> tuple[list[Tool], Fit]:
        try:
            forms = self._traits.shows_tools and self._remember(tools, lambda: choose_forms(self._render, tools))
            if not forms:
                return tools, replace(fit, lists_tools=True)
            tools = [form(tool) for form, tool in zip(forms, tools, strict=True)]
        except RecursionError:
            raise InvalidRequest("The tools are nested too deeply.", param="tools") from None
        return tools, replace(fit, explains_calls=self._reply_format.built_in and fit.context.may_call)

    def _remember(self, key: Any, compute: Callable[[], _Value]) -> _Value:
        """By a digest, so that no request's text is kept."""
        digest = hashlib.sha256(json.dumps(key).encode()).digest()
        try:
            return self._remembered[digest]  # type: ignore[no-any-return]
        except KeyError:
            value = compute()
        if len(self._remembered) >= _MAX_REMEMBERED:
            self._remembered.clear()
        self._remembered[digest] = value
        return value

    def _search(self, sample: Sample, fit: Fit, has_tools: bool, own: bool) -> tuple[frozenset[Rewrite], int | None]:
        """The rewrites, and the turn that is lost if none will do. What is always refused is left as it is."""
        tools = [samples.tool(samples.mark(sample.spare_mark))] if has_tools else []
        prompts: dict[str, str | None] = {}

        def render(steps: frozenset[Rewrite]) -> str | None:
            fitted = replace(fit, steps=steps).apply(sample.turns, tools)
            if (key := json.dumps(fitted)) not in prompts:
                prompts[key] = self._render(*fitted, fit.context.opens_reply)
            return prompts[key]

        def is_whole(steps: frozenset[Rewrite]) -> bool:
            if (prompt := render(steps)) is None or (tools and not samples.shows(prompt, sample.spare_mark)):
                return False
            return sample.find_lost(prompt) is None

        needed = self._against_garbling(sample.turns)
        ways = self._ways_to_write_calls(sample.turns, own)
        if is_whole(least := needed | ways[0]):
            return least, None
        # From the strictest form that is whole, each rewrite is taken away that the format can do without.
        for way in ways:
            for extra in set(), {rewrites.inline_first_instructions}:
                if is_whole(steps := (_STRICT - _FOR_OWN_CALLS if way else _STRICT) | needed | way | extra):
                    return _fewest(steps, needed | way, is_whole), None
        if self._may_omit:
            return ways[0], None
        if is_whole(_LAST_RESORT):
            return _LAST_RESORT, None
        prompt = render(least)
        return least, None if prompt is None else sample.find_lost(prompt)

    def _ways_to_write_calls(self, turns: list[Message], own: bool) -> list[frozenset[Rewrite]]:
        """Best first."""
        ways: list[frozenset[Rewrite]] = [frozenset(), *(frozenset([way]) for way in _AS_TEXT)]
        if not any("tool_calls" in turn for turn in turns):
            return ways[:1]
        if own and self._traits.shows_calls:
            return ways
        # A template that knows no tools may print any role, but its model has never seen that of a result.
        return ways[1:] if self._traits.shows_tools else ways[2:]

    def _against_garbling(self, turns: list[Message]) -> frozenset[Rewrite]:
        """The rewrites whose lack no missing mark would show."""
        traits, results = self._traits, [turn for turn in turns if turn["role"] == "tool"]
        first = next((turn["role"] for turn in turns if turn["role"] not in INSTRUCTING), None)
        needed: dict[Rewrite, bool] = {
            rewrites.pair_results: not call_ids.in_call_order(turns) and not traits.tells_results_apart,
            rewrites.name_results: any("name" not in turn for turn in results) and traits.prints_missing_name,
            rewrites.fill_empty_results: any(map(is_empty, results)) and traits.skips_empty_result,
            rewrites.put_names_in_ids: any("tool_calls" in turn for turn in turns) and traits.names_calls_by_id,
            rewrites.open_with_user: first == "assistant" and traits.takes_first_turn_for_users,
        }
        return frozenset(rewrite for rewrite, is_needed in needed.items() if is_needed)


def _fewest(
    steps: frozenset[Rewrite], kept: frozenset[Rewrite], is_whole: Callable[[frozenset[Rewrite]], bool]
) -> frozenset[Rewrite]:
    """Taking one away can make another needless, so it goes on until none can go."""
    before = None
    while steps != before:
        before = steps
        for rewrite in reversed(_ORDER):
            if rewrite in steps - kept and is_whole(fewer := steps - {rewrite}):
                steps = fewer
    return steps
