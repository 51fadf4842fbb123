"""Prompts from a Jinja chat template."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

from tercet.errors import InvalidRequest, StartupError, Unsupported
from tercet.settings import RenderSettings
from tercet.v1.render_pb2 import TOOL_CHOICE_AUTO, TOOL_CHOICE_NAMED, TOOL_CHOICE_REQUIRED, PromptLimits
from tercet_render.formats import detection, messages, template_files, tools_as_text
from tercet_render.formats.base import Chat, Encoded
from tercet_render.formats.masking import Markers, Mask, Strength
from tercet_render.formats.messages import Message
from tercet_render.formats.sandbox import Sandbox, TemplateFailed
from tercet_render.formats.strict_encoder import StrictEncoder
from tercet_render.formats.template_files import Source
from tercet_render.hf_tokenizer import HfTokenizer

# The request's own fields set these, or they are options of transformers that would silently do nothing here.
_RESERVED = {
    *("messages", "tools", "add_generation_prompt", "continue_final_message", "conversation", "self"),
    *("tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs"),
}
# Characters that `Mask.stand_in` is asked for, to mark places in the text. No marker or word starts with them.
_EMBEDS, _CUT = "\0", "\1"


@dataclass(frozen=True)
class _Template:
    source: Source
    takes_parts: bool
    reads_tools: bool


class JinjaFormat:
    def __init__(self, tokenizer: HfTokenizer, settings: RenderSettings) -> None:
        self._tokenizer, self._settings, self._sandbox = tokenizer, settings, Sandbox()
        self._markers = Markers(tokenizer.markers, tokenizer.special_markers)
        self._encoder = StrictEncoder(tokenizer, self._markers, trusting=settings.trust_control_tokens)
        self._shows_system = functools.lru_cache(maxsize=8)(self._probe_system)
        if taken := {*_RESERVED, "chat_template"} & settings.default_chat_template_kwargs.keys():
            raise StartupError(f"--default-chat-template-kwargs cannot set {min(taken)!r}; remove it.")
        self._defaults = {"documents": None, **tokenizer.hf.special_tokens_map, **settings.default_chat_template_kwargs}

        sources = tokenizer.templates
        if chosen := settings.chat_template:
            sources = {"default": sources.get(chosen) or template_files.of_flag(chosen)}
        self._templates = {name: self._check(source) for name, source in sources.items()}
        text = "\n".join(sources[name].text for name in ("default", "tool_use") if name in sources)
        self.tool_parser: str = settings.tool_call_parser or detection.tool_parser(text)
        self.reasoning_parser: str = settings.reasoning_parser or detection.reasoning_parser(text)
        self.short_call_ids = self.tool_parser == "mistral"

    def encode(self, chat: Chat, limits: PromptLimits) -> Encoded:
        tools = messages.shown_tools(chat, self._settings)
        variables = {name: value for name, value in chat.variables.items() if name != "chat_template"}
        if taken := _RESERVED & variables.keys():
            raise InvalidRequest(f"chat_template_kwargs cannot set {min(taken)!r}.", param="chat_template_kwargs")
        if chat.documents is not None:
            variables["documents"] = chat.documents
        template = self._choose(chat, has_tools=bool(tools))
        try:
            turns = [messages.normalize(message, short_call_ids=self.short_call_ids) for message in chat.messages]
            mask = Mask(self._markers, [turns, tools, variables, self._defaults, template.source.text])
            text = self._guarded_text(template, chat, mask, turns, [tools, variables, chat.tool_name])
        except TemplateFailed as error:
            place = template.source.place(error.line, for_caller=True)
            outcome = f"failed on these messages: {place}" if error.line else "refused these messages"
            raise InvalidRequest(f"The chat template {outcome}: {error}", param="messages") from error
        except RecursionError:
            raise InvalidRequest("The messages, tools or variables are nested too deeply.", param="messages") from None

        clipped = self._tokenizer.clip(text, limits, "messages")
        encoded = self._encoder.encode(clipped, mask, mask.stand_in(_EMBEDS), chat)
        if encoded.offsets and not limits.keep_start and (dropped := len(text) - len(clipped)):
            return Encoded(encoded.token_ids, [(start + dropped, end + dropped) for start, end in encoded.offsets])
        return encoded

    def _check(self, source: Source) -> _Template:
        """One of the server's own templates, at start-up."""
        advice = "mend it" if self._settings.chat_template else "mend it, or set --chat-template"
        if not source.text.strip():
            raise StartupError(f"{source.place(None)}: the chat template is empty; {advice}.")
        try:
            return self._inspect(source)
        except TemplateFailed as error:
            raise StartupError(f"{source.place(error.line)}: {str(error).rstrip('.')}; {advice}.") from None

    def _inspect(self, source: Source) -> _Template:
        found, wanted = self._sandbox.inspect(source.text), self._settings.chat_template_content_format
        return _Template(source, found["takes_parts"] if wanted == "auto" else wanted == "openai", found["reads_tools"])

    def _choose(self, chat: Chat, *, has_tools: bool) -> _Template:
        own = chat.variables.get("chat_template") if chat.template is None else chat.template
        if own is None:
            if template := (has_tools and self._templates.get("tool_use")) or self._templates.get("default"):
                return template
            raise Unsupported("This model has no chat template; use /v1/completions, or serve it with --chat-template.")
        if not self._settings.trust_request_chat_template:
            raise InvalidRequest(
                "A request may bring its own chat_template only if the server has --trust-request-chat-template.",
                param="chat_template",
            )
        if not isinstance(own, str):
            raise InvalidRequest("chat_template must be a string.", param="chat_template")
        source = self._tokenizer.templates.get(own) or template_files.given(own, "chat_template")
        try:
            return self._inspect(source)
        except TemplateFailed as error:
            place = source.place(error.line, for_caller=True)
            raise InvalidRequest(f"{place}: {str(error).rstrip('.')}.", param="chat_template") from error

    def _guarded_text(self, template: _Template, chat: Chat, mask: Mask, turns: list[Message], rest: list[Any]) -> str:
        """The prompt, in which only the template's markers are left unmasked."""
        if self._settings.trust_control_tokens:
            return self._text(template, chat, mask, turns, *rest)

        def masked(strength: Strength) -> list[Any]:
            return [[mask.message(turn, strength) for turn in turns], *mask.value(rest, strength)]

        # A template may join, trim or wrap a caller's text into a marker. Stronger masks show whether it has, but
        # may also change what it does, so their text is taken only where it is the same or the markers are not.
        inputs = masked(Strength.MARKERS)
        text = self._text(template, chat, mask, *inputs)
        if (strongest := masked(Strength.NAMES)) == inputs:
            return text
        stronger = masked(Strength.BRACKETS)
        if strongest != stronger:
            with contextlib.suppress(TemplateFailed):
                if mask.reveal(other := self._text(template, chat, mask, *strongest)) == mask.reveal(text):
                    return other
        if stronger == inputs:
            return text
        other = self._text(template, chat, mask, *stronger)
        return text if self._markers.pattern.findall(text) == self._markers.pattern.findall(other) else other

    def _text(
        self,
        template: _Template,
        chat: Chat,
        mask: Mask,
        turns: list[Message],
        tools: list[dict[str, Any]],
        variables: dict[str, Any],
        tool_name: str,
    ) -> str:
        style = tools_as_text.Style(chat.tool_choice, self._settings.tool_call_parser or "", tool_name)
        if not template.reads_tools:
            if "tool_calls" not in template.source.text:
                turns = tools_as_text.rewrite_history(turns, style)
            forced = chat.tool_choice in (TOOL_CHOICE_REQUIRED, TOOL_CHOICE_NAMED)
            if tools and (forced or (chat.tool_choice == TOOL_CHOICE_AUTO and style.parser)):
                turns = tools_as_text.describe(turns, tools, style, has_system=self._shows_system(template))

        cut = mask.stand_in(_CUT)
        laid_out = [_lay_out(turn, template, mask.stand_in(_EMBEDS), chat.image_token) for turn in turns]
        if chat.continue_final_message and laid_out:
            # The space shows whether the template trims the message's end.
            laid_out[-1]["content"] = _append(laid_out[-1]["content"], f"{cut} ")
        if effort := chat.reasoning_effort:
            variables = {"enable_thinking": effort != "none"} | variables | {"reasoning_effort": effort}
        own = {"messages": laid_out, "tools": tools or None, "add_generation_prompt": chat.add_generation_prompt}
        text = mask.unescape(self._sandbox.render(template.source.text, self._defaults | variables | own))
        if not chat.continue_final_message:
            return text
        before, found, after = text.rpartition(cut)
        if not found:
            raise InvalidRequest(
                "The chat template leaves out the final message, so it cannot be continued.",
                param="continue_final_message",
            )
        return before if after.startswith(" ") else before.rstrip()

    def _probe_system(self, template: _Template) -> bool:
        turns = [{"role": role, "content": [messages.text_part(f"{role} probe")]} for role in ("system", "user")]
        own = {"messages": [_lay_out(turn, template, "", "") for turn in turns], "add_generation_prompt": True}
        try:
            return "system probe" in self._sandbox.render(template.source.text, self._defaults | own)
        except TemplateFailed:
            return False


def _lay_out(message: Message, template: _Template, fence: str, image_token: str) -> Message:
    """Prompt embeddings pass through the template as their rows' numbers between two fences."""

    def spell(part: Message) -> str:
        if part["type"] == "prompt_embeds":
            return f"{fence}{part['first_row']},{part['num_rows']}{fence}"
        return str(part.get("text", image_token))

    parts = message["content"]
    content: str | list[Message]
    # As in vLLM, a tool's result is one string, since even templates that loop over parts expect that of it.
    if template.takes_parts and message["role"] != "tool":
        content = [part if part["type"] == "image" else messages.text_part(spell(part)) for part in parts]
    else:
        content = "".join(
            f"\n{text}" if index and "text" in parts[index] and "text" in parts[index - 1] else text
            for index, text in enumerate(map(spell, parts))
        )
    role = "system" if message["role"] == "developer" and "developer" not in template.source.text else message["role"]
    return message | {"role": role, "content": content}


def _append(content: str | list[Message], text: str) -> str | list[Message]:
    if isinstance(content, str):
        return content + text
    if content and "text" in content[-1]:
        return [*content[:-1], messages.text_part(content[-1]["text"] + text)]
    return [*content, messages.text_part(text)]
