"""Texts and pairs as messages for the chat template, for a model that sentence-transformers saved that way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from tercet.model.pooling.sentence_modules import MessageFormat
from tercet.runtime.errors import InvalidRequest, RequestError, StartupError
from tercet.v1.pooling_pb2 import Fitting
from tercet.v1.render_pb2 import PromptLimits
from tercet_render.formats.base import ChatFormat
from tercet_render.messages import Chat, Message, text_part
from tercet_render.pooling.inputs import max_input_len, text_budgets
from tercet_render.pooling.tokenization import Tokenized, truncate

_FILLERS = ("0", "1 2 3 4")  # texts whose last tokens differ
_PROBE_TOKENS = 1 << 16


def prompt_limits(needed: int, *, start: bool) -> PromptLimits:
    most = 4 * needed + 1024  # more than needed, so that a refusal can mostly state the true size
    return PromptLimits(context_len=most, keep_tokens=most, keep_start=start, only_tokenizing=True)


@dataclass(frozen=True)
class TemplateOptions:
    """What one request's inputs share."""

    chat: Chat  # with the messages that go before each input's
    fitting: Fitting
    endings: dict[bytes, list[int]] = field(default_factory=dict)  # by the messages without their texts


class SentenceTemplate:
    def __init__(self, chat_format: ChatFormat, saved: MessageFormat, roles: Sequence[str], *, replaced: bool) -> None:
        """`roles` are those of an input's texts. A `replaced` template gets content in the form it reads."""
        self._format, self._as_parts = chat_format, bool(saved.as_parts)
        self._chat = Chat(
            [],
            variables=dict(saved.variables),
            add_generation_prompt=saved.add_generation_prompt,
            verbatim=saved.as_parts is not None and not replaced,
        )
        first, second = _FILLERS
        usual = [self.message(role, first) for role in roles]
        try:
            expected = self._probe(usual)
            for role in roles:
                if self._probe([self.message(own, second if own == role else first) for own in roles]) == expected:
                    raise InvalidRequest(f"It leaves out the text of a message with the role {role}.")
        except RequestError as error:
            raise StartupError(
                "The model's modality_config sends texts through its chat template, which cannot take them "
                f"({error.message.rstrip('.')}); set --chat-template."
            ) from None
        self._reads_instruction = self._differ(*((usual, {"instruction": text}) for text in _FILLERS))
        self._reads_system = self._differ(*(([self.message("system", text), *usual], {}) for text in _FILLERS))

    def message(self, role: str, text: str) -> Message:
        return {"role": role, "content": [text_part(text)] if self._as_parts else text}

    def options(self, prompt: str, task: str, extra: Chat, fitting: Fitting) -> TemplateOptions:
        """An instruction that the template has no variable for takes the place of the prompt."""
        variables = ({"task": task} if task and self._chat.verbatim else {}) | self._chat.variables | extra.variables
        if not self._reads_instruction and (instruction := extra.variables.get("instruction")):
            if not (self._reads_system and isinstance(instruction, str)):
                raise InvalidRequest("This model's template does not read instruction.", param="instruction")
            prompt = variables.pop("instruction")
        chat = replace(
            self._chat,
            messages=[self.message("system", prompt)] if prompt else [],
            variables=variables,
            add_generation_prompt=self._chat.add_generation_prompt or extra.add_generation_prompt,
        )
        return TemplateOptions(chat, fitting)

    def encode(self, messages: list[Message], options: TemplateOptions, *, whole: bool = True) -> Tokenized:
        """Truncation cuts the whole prompt, and then writes the template's ending over the last tokens."""
        fitting, chat = options.fitting, replace(options.chat, messages=[*options.chat.messages, *messages])
        bounds = prompt_limits(max_input_len(fitting), start=fitting.keep_start)
        token_ids = self._format.encode(chat, bounds).token_ids
        if not (fitting.HasField("keep_tokens") and len(token_ids) >= fitting.keep_tokens):
            return Tokenized("", token_ids, whole and len(token_ids) <= bounds.keep_tokens)
        ending = self._ending(chat, options.endings)
        kept = truncate(token_ids, fitting.keep_tokens, start=fitting.keep_start)
        [count] = text_budgets(fitting, len(ending), [len(kept)])
        return Tokenized("", kept[:count] + ending, whole=True)

    def _ending(self, chat: Chat, known: dict[bytes, list[int]]) -> list[int]:
        """The last tokens that do not depend on the texts."""

        def filled(text: str) -> list[Message]:
            return [
                message
                if message["role"] == "system"
                else message | {"content": [text_part(text)] if isinstance(message.get("content"), list) else text}
                for message in chat.messages
            ]

        if (key := orjson.dumps(filled(""))) not in known:
            bounds = prompt_limits(_PROBE_TOKENS, start=False)
            first, second = (self._format.encode(replace(chat, messages=filled(f)), bounds).token_ids for f in _FILLERS)
            pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
            known[key] = truncate(first, next((count for count, (a, b) in pairs if a != b), 0), start=False)
        return known[key]

    def _probe(self, messages: list[Message], variables: Mapping[str, Any] = {}) -> list[int]:
        chat = replace(self._chat, messages=messages, variables={**self._chat.variables, **variables})
        return self._format.encode(chat, prompt_limits(_PROBE_TOKENS, start=True)).token_ids

    def _differ(self, *probes: tuple[list[Message], dict[str, str]]) -> bool:
        try:
            return self._probe(*probes[0]) != self._probe(*probes[1])
        except RequestError:
            return False
