"""Takes an assistant's turn apart: the header that the prompt holds, the reply's parts, and what ends it."""

import re
from collections.abc import Collection

from tercet.v1.reply_format_pb2 import Delimiters, ReasoningFormat, ReplyFormat
from tercet_render.derivation import reasoning
from tercet_render.derivation.alignment import TAG, common_prefix, common_suffix
from tercet_render.derivation.calls import CallSamples
from tercet_render.derivation.samples import CONTENT, REASONING, Sampler


class Turns:
    """What one template's renderings show. `eos` has the text of the tokens that are known to end a reply."""

    def __init__(self, sampler: Sampler, eos: Collection[str]) -> None:
        self._sampler, self._eos = sampler, [token for token in eos if token]
        self._generation_prompt = sampler.generation_prompt or ""
        self._answer_head, self._shows_answer, self._answer_tail = (sampler.answer() or "").partition(CONTENT)
        self._header = common_prefix(self._generation_prompt, self._answer_head)
        self._surplus = ""
        self.calls = CallSamples.find(sampler)
        self.format = ReplyFormat()
        self.end_marker = ""
        """What ends a turn of calls, if an answer ends otherwise."""

        rendered = self._rendered_reasoning()
        if found := rendered or reasoning.from_source(sampler.template.source.text, self._generation_prompt):
            prompts = (self._generation_prompt, sampler.generation_prompt_without_thinking() or "")
            found.always = all(prompt.rstrip().endswith(found.opening.strip()) for prompt in prompts)
            self.format.reasoning.CopyFrom(found)
        if self.calls:
            self._add_calls(self.calls)
        elif rendered:
            self._add_content(self._before_eos(self._answer_tail))

    def reply(self, sample: str) -> str:
        """As the model would write the turn, from the end of the header to the token that ends it."""
        return self._before_eos(self._after_header(sample).rstrip().removesuffix(self._surplus))

    def _rendered_reasoning(self) -> ReasoningFormat | None:
        reasoned, plain = (self._sampler.answer(reasoning=REASONING) or "").partition(CONTENT)[0], self._answer_head
        if REASONING not in reasoned and self.calls:  # some keep only the reasoning that led to a call
            reasoned, plain = self.calls.head_with(reasoning=REASONING), self.calls.head
        return reasoning.from_rendering(reasoned, plain, self._header, self._generation_prompt)

    def _add_calls(self, calls: CallSamples) -> None:
        if self._without_reasoning(self._generation_prompt.removeprefix(self._header)).strip():
            # The generation prompt is not how a past turn begins, so the header is what past turns have in common.
            self._header = common_prefix(self._answer_head, calls.head)
        answer_tail, calls_tail = self._split_endings(calls)
        self._add_content(answer_tail)
        content = self.format.content
        head = self._start(calls.head).removeprefix(content.opening + content.closing if content.closing else "")
        head = head.lstrip("\n")
        self.format.calls.append(calls.call_format(head, calls_tail))

        before, found, after = self._after_header(calls.head_with(content=CONTENT)).partition(CONTENT)
        opening, closing = (
            self._without_reasoning(before),
            after.removesuffix(head if after.endswith(head) else head.lstrip()),
        )
        is_reasoning = self.format.reasoning.opening and before.endswith(self.format.reasoning.opening)
        if found and closing != after and closing == self._before_eos(closing) and not is_reasoning:
            preamble = Delimiters(opening=opening if opening.strip() else "", closing=closing)
        elif content.opening and TAG.search(common_suffix(self._header, self.format.reasoning.closing)):
            # Each part is a message of its own, so text ends as reasoning does.
            preamble = Delimiters(opening=content.opening, closing=self.format.reasoning.closing)
        else:
            return
        if preamble != content:
            self.format.preamble.CopyFrom(preamble)

    def _add_content(self, closing: str) -> None:
        if self._shows_answer and (opening := self._start(self._answer_head)).strip():
            self.format.content.opening, self.format.content.closing = opening, closing

    def _split_endings(self, calls: CallSamples) -> tuple[str, str]:
        """What follows an answer and what follows the last call's arguments, less the ending that they share."""
        answer, tail = self._answer_tail.rstrip(), calls.tail.rstrip()
        followed = (self._sampler.answer(followed=True) or "").partition(CONTENT)[2]
        if calls.style.answered:  # all after the token that ends the answer belongs to the results
            last = next(reversed(TAG.findall(answer)), "")
            tail = tail[: tail.index(last) + len(last)] + answer.rpartition(last)[2] if last and last in tail else tail
        ending = shared = common_suffix(answer, tail)
        answer, tail = answer.removesuffix(shared), tail.removesuffix(shared)
        if tags := list(TAG.finditer(shared)):
            # Some templates add a header for the next turn, or instructions, after whichever turn is last.
            last_tag = tags[-1] if followed.startswith(self._answer_tail.rstrip()) else tags[0]
            ending, tail = shared[: last_tag.end()], tail.partition(last_tag[0])[0] if len(tags) == 1 else tail
        elif tail == self._before_eos(tail):
            tail = self._find_end_marker(calls, tail, ends_answers=bool(answer.strip()))
        self._surplus = shared[len(ending) :]
        if self._before_eos(answer + tail) == answer + tail and (ending := self._before_eos(ending)).strip():
            self.format.ending = ending.rstrip()
        return self._before_eos(answer), self._before_eos(tail)

    def _find_end_marker(self, calls: CallSamples, tail: str, *, ends_answers: bool) -> str:
        """Returns `tail` without it."""
        if ends_answers:
            found = re.search(rf"(?:{TAG.pattern})\Z", tail)
            if found and found[0] not in (calls.gap or ""):
                self.end_marker = found[0]
                self._eos.append(found[0])
        elif found := TAG.match(calls.tail_before_results().removeprefix(tail)):
            self.end_marker = found[0]  # turns have no end of their own, so the header of the results is one
        return self._before_eos(tail)

    def _after_header(self, sample: str) -> str:
        return sample[len(common_prefix(self._header, sample)) :]

    def _start(self, sample: str) -> str:
        return self._without_reasoning(self._after_header(sample))

    def _without_reasoning(self, text: str) -> str:
        """Less any markers of reasoning at its start, which have nothing between them."""
        if not self.format.HasField("reasoning"):
            return text
        opening, closing = (
            re.escape(m.strip()) for m in (self.format.reasoning.opening, self.format.reasoning.closing)
        )
        return re.sub(rf"\A\s*(?:{opening}\s*(?:{closing})?|{closing})\n*", "", text)

    def _before_eos(self, text: str) -> str:
        return text[: min((place for token in self._eos if (place := text.find(token)) >= 0), default=None)]
