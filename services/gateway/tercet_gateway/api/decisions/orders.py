"""Averaging over the orders of a choice's options, since models favour some letters and places whatever is in them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tercet.runtime.errors import InvalidRequest
from tercet_gateway.api.decisions.questions import CHOICE, Question

MAX_PROMPTS = 256


class Ordering(NamedTuple):
    """A question as one prompt puts it."""

    question: Question
    places: Sequence[int]  # where each of the caller's options is in it


def orderings(questions: Sequence[Question], *, average: bool) -> list[list[Ordering]]:
    """For each question. A score's order means something, and yes and no are their own labels, so those have one."""
    found = [
        _rotations(question)
        if average and question.kind is CHOICE
        else [Ordering(question, range(len(question.options)))]
        for question in questions
    ]
    if (count := sum(map(len, found))) > MAX_PROMPTS:
        raise InvalidRequest(
            f"With average_orders each option of a choice takes a prompt, and these questions take {count}; "
            f"the most is {MAX_PROMPTS}."
        )
    return found


def _rotations(question: Question) -> list[Ordering]:
    """Each option has each place once. They start from the sorted order, so the caller's own changes no prompt."""
    options, count = sorted(question.options), len(question.options)
    ranks = [options.index(option) for option in question.options]
    return [
        Ordering(replace(question, options=options[turn:] + options[:turn]), [(rank - turn) % count for rank in ranks])
        for turn in range(count)
    ]
