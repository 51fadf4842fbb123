"""Prompts from a Jinja chat template."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tercet.runtime.errors import InvalidRequest, StartupError, Unsupported
from tercet.runtime.settings import RenderSettings
from tercet.v1.render_pb2 import PromptLimits
from tercet_render import messages
from tercet_render.derivation.derive import derive_reply
from tercet_render.fitting.fitter import Fit, Fitter
from tercet_render.fitting.samples import turn
from tercet_render.formats import media_markers, raw_arguments
from tercet_render.formats.base import check_variables, misspelling, shown_tools
from tercet_render.formats.efforts import nearest_effort
from tercet_render.formats.layout import Layout
from tercet_render.messages import Chat, MediaMarker, Message
from tercet_render.templates import probes
from tercet_render.templates.probes import Template
from tercet_render.templates.sandbox import Sandbox, TemplateError, TemplateLimitError
from tercet_render.templates.sources import TemplateSource, detect_wrapping, template_from_text, templates_from_flag
from tercet_render.tokenizers.base import Encoded
from tercet_render.tokenizers.hf import HfTokenizer
from tercet_render.tokenizers.masking import ARGUMENTS, CUT, EMBEDS, Mask, MaskLevel

# The request's own fields set these, or they are options of transformers that would silently do nothing here.
_RESERVED = {
    *("messages", "tools", "add_generation_prompt", "continue_final_message", "conversation", "self"),
    *("tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs"),
}
_MAX_SWITCH_LEN = 64

_Switches = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class _Job:
    """What stays the same while one chat is rendered under several masks."""

    template: Template
    chat: Chat
    mask: Mask
    layout: Layout
    fit: Fit | None


class JinjaFormat:
    def __init__(
        self,
        tokenizer: HfTokenizer,
        settings: RenderSettings,
        *,
        pooling: bool = False,
        eos_token_ids: Sequence[int] = (),
    ) -> None:
        self._tokenizer, self._settings, self._sandbox = tokenizer, settings, Sandbox()
        self._markers = tokenizer.marker_patterns
        self._pooling = pooling
        self._probed = functools.lru_cache(maxsize=32)(self._probe)
        self._effort = functools.lru_cache(maxsize=32)(self._nearest_effort)
        if taken := {*_RESERVED, "chat_template"} & settings.default_chat_template_kwargs.keys():
            raise StartupError(f"--default-chat-template-kwargs cannot set {min(taken)!r}; remove it.")
        self._defaults = {"documents": None, **tokenizer.hf.special_tokens_map, **settings.default_chat_template_kwargs}

        sources = tokenizer.templates
        if chosen := settings.chat_template:
            sources = {"default": sources[chosen]} if chosen in sources else templates_from_flag(chosen)
        # A pooling model may have inherited a template that it never uses.
        probed = ("default", "tool_use") if chosen or not pooling else ()
        self._templates = {name: self._check(source, probe=name in probed) for name, source in sources.items()}
        self.template_texts = {name: source.text for name, source in sources.items()}
        read = {name for template in self._templates.values() for name in template.names}
        for name in settings.default_chat_template_kwargs:
            if meant := misspelling(name, read):
                raise StartupError(f"--default-chat-template-kwargs sets {name!r}, but the template reads {meant!r}.")
        default, tool_use = (None if pooling else self._templates.get(name) for name in ("default", "tool_use"))
        eos = tokenizer.pieces([token for token in (tokenizer.eos_token_id, *eos_token_ids) if token is not None])
        derived = derive_reply(default, tool_use, tokenizer.markers, eos, settings)
        self.reply_format, self.end_markers, self.short_call_ids = derived

    def encode(self, chat: Chat, limits: PromptLimits) -> Encoded:
        tools = shown_tools(chat, self._settings)
        variables = {name: value for name, value in chat.variables.items() if name != "chat_template"}
        if taken := _RESERVED & variables.keys():
            raise InvalidRequest(f"chat_template_kwargs cannot set {min(taken)!r}.", param="chat_template_kwargs")
        if chat.documents is not None:
            variables["documents"] = chat.documents
        template = self._choose(chat, has_tools=bool(tools))
        if not chat.verbatim:
            check_variables(variables, template.names)
        if "thinking" not in template.names and isinstance(thinking := variables.get("thinking"), bool):
            variables.setdefault("enable_thinking", thinking)
        try:
            if effort := chat.reasoning_effort:
                taken_effort = {"reasoning_effort": level} if (level := self._effort(template, effort)) else {}
                variables = {"enable_thinking": effort != "none"} | variables | taken_effort
            text, mask = self._fitted_text(template, chat, tools, variables, limits)
        except TemplateError as error:
            place = template.source.location(error.line, for_caller=True)
            outcome = f"failed on these messages: {place}" if error.line else "refused these messages"
            raise InvalidRequest(f"The chat template {outcome}: {error}", param="messages") from error
        except RecursionError:
            raise InvalidRequest("The messages, tools or variables are nested too deeply.", param="messages") from None

        clipped = text = media_markers.expand(text, chat)
        if limits.HasField("keep_tokens"):
            length = len(self._tokenizer.clip(mask.unmask(text), limits, "messages"))
            clipped = text[:length] if limits.keep_start else text[len(text) - length :]
        encoded = self._tokenizer.strict.encode(clipped, mask, chat, trusted=self._settings.trust_control_tokens)
        if encoded.offsets and not limits.keep_start and (dropped := len(text) - len(clipped)):
            return Encoded(encoded.token_ids, [(start + dropped, end + dropped) for start, end in encoded.offsets])
        return encoded

    def _check(self, source: TemplateSource, *, probe: bool) -> Template:
        """One of the server's own templates, at start-up."""
        advice = "mend it" if self._settings.chat_template else "mend it, or set --chat-template"
        if probe and (problem := detect_wrapping(source)):
            raise StartupError(f"{source.location(None)}: {problem}; {advice}.")
        if not source.text.strip():
            raise StartupError(f"{source.location(None)}: the chat template is empty; {advice}.")
        try:
            template = self._inspect(source)
        except TemplateError as error:
            raise StartupError(f"{source.location(error.line)}: {str(error).rstrip('.')}; {advice}.") from None
        if not probe or probes.shows_user(template) is not False:
            return template
        # One that reads `content[0].text` has no loop to show that it takes parts.
        other = replace(template, takes_parts=not template.takes_parts)
        if probes.shows_user(other):
            if self._settings.chat_template_content_format == "auto":
                return other
            advice = "set --chat-template-content-format to auto"
        raise StartupError(
            f"{source.location(None)}: the chat template leaves the user's text out of the prompt; {advice}."
        )

    def _inspect(self, source: TemplateSource) -> Template:
        found, wanted = self._sandbox.inspect(source.text), self._settings.chat_template_content_format
        takes_parts = found["takes_parts"] if wanted == "auto" else wanted == "openai"
        template = Template(source, takes_parts, frozenset(found["names"]), functools.partial(self._render, source))
        return probes.with_needed_variables(template) if template.names & {"tools", "functions"} else template

    def _render(self, source: TemplateSource, variables: dict[str, Any]) -> str:
        return self._sandbox.render(source.text, self._defaults | variables)

    def _choose(self, chat: Chat, *, has_tools: bool) -> Template:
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
        source = self._tokenizer.templates.get(own) or template_from_text(own, "chat_template")
        try:
            return self._inspect(source)
        except TemplateError as error:
            place = source.location(error.line, for_caller=True)
            raise InvalidRequest(f"{place}: {str(error).rstrip('.')}.", param="chat_template") from error

    def _probe(self, template: Template, switches: _Switches, fits: bool) -> tuple[Layout, Fitter | None]:
        """What a template shows may depend on its switches, such as `enable_thinking`."""
        is_auto = self._settings.chat_template_content_format == "auto"
        layout = Layout(template, dict(switches), probes=fits, probes_content=is_auto)
        is_callers = template not in self._templates.values()
        return layout, Fitter(layout.render_sample, self.reply_format, may_omit=is_callers) if fits else None

    def _nearest_effort(self, template: Template, effort: str) -> str | None:
        def is_taken(level: str) -> bool:
            layout, _ = self._probed(
                template, (("enable_thinking", level != "none"), ("reasoning_effort", level)), False
            )
            return layout.render_sample([turn("user", 0)], [], True) is not None

        return nearest_effort(effort, is_taken) if "reasoning_effort" in template.names else effort

    def _fitted_text(
        self, template: Template, chat: Chat, tools: list[Message], variables: dict[str, Any], limits: PromptLimits
    ) -> tuple[str, Mask]:
        switches = tuple(sorted((k, v) for k, v in variables.items() if k in template.names and _is_switch(v)))
        # An embedding must be that of the model's own prompt, whatever its template leaves out.
        layout, fitter = self._probed(template, switches, not (self._pooling or chat.verbatim))
        turns = [messages.normalize(message, short_call_ids=self.short_call_ids) for message in chat.messages]
        mask = Mask(self._markers, [turns, tools, variables, self._defaults, template.source.text])

        def attempt(*, own_calls: bool) -> str:
            said, shown, fit = (
                fitter.prepare(chat, turns, tools, own_calls=own_calls) if fitter else (turns, tools, None)
            )
            job = _Job(template, chat, mask, layout, fit)
            text = self._masked_text(job, said, [shown, variables], limits)
            if chat.documents:
                probes.check_documents(lambda marked: self._text(job, said, shown, variables | marked), chat.documents)
            return text

        try:
            return attempt(own_calls=True), mask
        except TemplateError as error:
            # No outline shows that a template fails on some argument's value, such as a number where it expects text.
            if fitter and not isinstance(error, TemplateLimitError) and any("tool_calls" in each for each in turns):
                with contextlib.suppress(TemplateError):
                    return attempt(own_calls=False), mask
            raise

    def _masked_text(self, job: _Job, turns: list[Message], rest: list[Any], limits: PromptLimits) -> str:
        """The prompt, in which only the template's markers are left unmasked."""
        mask = job.mask

        def masked(level: MaskLevel) -> list[Any]:
            return [[mask.message(turn, level) for turn in turns], *mask.value(rest, level)]

        trusted = self._settings.trust_control_tokens
        inputs = [turns, *rest] if trusted else masked(MaskLevel.MARKERS)
        text = self._text(job, *inputs)
        if not limits.HasField("keep_tokens"):
            self._tokenizer.reject_too_long(mask.unmask(text), limits, "messages")
        # A template may join, trim or wrap a caller's text into a marker. Stronger masks show whether it has, but
        # may also change what it does, so their text is taken only where it is the same or the markers are not.
        if trusted or (strongest := masked(MaskLevel.NAMES)) == inputs:
            return text
        stronger = masked(MaskLevel.BRACKETS)
        if strongest != stronger:
            with contextlib.suppress(TemplateError):
                if mask.unmask(other := self._text(job, *strongest)) == mask.unmask(text):
                    return other
        if stronger == inputs:
            return text
        other = self._text(job, *stronger)
        return text if self._markers.pattern.findall(text) == self._markers.pattern.findall(other) else other

    def _text(self, job: _Job, turns: list[Message], tools: list[Message], variables: dict[str, Any]) -> str:
        """Rewrites come after masking, so the markers in the calls that they write count as the template's."""
        chat, mask = job.chat, job.mask
        turns, raw = raw_arguments.hide(turns, delimiter := mask.placeholder(ARGUMENTS))
        cut = mask.placeholder(CUT)
        if chat.continue_final_message and turns:
            # The space shows whether the template trims the message's end.
            turns = [*turns[:-1], turns[-1] | {"content": _append(turns[-1]["content"], f"{cut} ")}]
        if job.fit:
            turns, tools = job.fit.apply(turns, tools)
        if chat.verbatim:
            laid_out = [_verbatim(*pair) for pair in zip(turns, chat.messages, strict=True)]
        else:
            spell = functools.partial(_spell, mask.placeholder(EMBEDS), chat.media_markers)
            turns = media_markers.with_markers_as_text(turns, chat)
            laid_out = job.layout.completed([job.layout.lay_out(message, spell) for message in turns])
        own = {"messages": laid_out, "tools": tools or None, "add_generation_prompt": chat.add_generation_prompt}
        text = raw_arguments.restore(mask.unescape(job.template.render(variables | own)), raw, delimiter)
        if not chat.continue_final_message:
            return text
        before, found, after = text.rpartition(cut)
        if not found:
            raise InvalidRequest(
                "The chat template leaves out the final message, so it cannot be continued.",
                param="continue_final_message",
            )
        return before if after.startswith(" ") else before.rstrip()


def _verbatim(message: Message, original: Message) -> Message:
    """A normalized message, whose content is a string again if it came as one."""
    return message | {"content": message["content"][0]["text"]} if isinstance(original.get("content"), str) else message


def _is_switch(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _MAX_SWITCH_LEN)


def _spell(delimiter: str, markers: Mapping[str, MediaMarker], part: Message) -> str:
    """Prompt embeddings pass through the template as their rows' numbers between two delimiters."""
    if part["type"] == "prompt_embeds":
        return f"{delimiter}{part['first_row']},{part['num_rows']}{delimiter}"
    return marker.whole if (marker := markers.get(part["type"])) else str(part.get("text", ""))


def _append(content: list[Message], text: str) -> list[Message]:
    if content and "text" in content[-1]:
        return [*content[:-1], messages.text_part(content[-1]["text"] + text)]
    return [*content, messages.text_part(text)]
