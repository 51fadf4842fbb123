"""Prompts from a Jinja chat template, which transformers runs in a sandbox."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import nodes

from tercet.errors import InvalidRequest, StartupError, Unsupported
from tercet.settings import RenderSettings
from tercet.v1.render_pb2 import Conversation, PromptLimits
from tercet_render.tokenizer import Tokenizer


def _read_template(value: str) -> str:
    """`--chat-template` is a file, or else the template itself."""
    if "{{" in value or "{%" in value:
        return value
    try:
        return Path(value).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        raise StartupError(f"--chat-template is neither Jinja nor a readable UTF-8 file: {value}.") from None


def _parse(template: str) -> nodes.Template:
    # transformers adds a block of its own, which only marks the assistant's text.
    for theirs, ours in (("endgeneration", "endwith"), ("generation", "with")):
        for opening in ("{% ", "{%- "):
            template = template.replace(f"{opening}{theirs} ", f"{opening}{ours} ")
    try:
        return jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(template)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"Line {error.lineno} of the chat template is wrong ({error.message}); mend it.") from None


def _loops_over_content(tree: nodes.Template) -> bool:
    def is_content(node: nodes.Node | None) -> bool:
        match node:
            case (
                nodes.Getattr(attr="content")
                | nodes.Getitem(arg=nodes.Const(value="content"))
                | nodes.Name(name="content")
            ):
                return True
            case nodes.Filter(node=inner):
                return is_content(inner)
        return False

    return any(is_content(loop.iter) for loop in tree.find_all(nodes.For))


class JinjaFormat:
    def __init__(self, tokenizer: Tokenizer, settings: RenderSettings) -> None:
        self._tokenizer = tokenizer
        own = tokenizer.hf.chat_template
        self._template: str | None = own.get("default") if isinstance(own, dict) else own
        if settings.chat_template:
            self._template = _read_template(settings.chat_template)
        loops, wanted = _loops_over_content(_parse(self._template or "")), settings.chat_template_content_format
        self._takes_parts = loops if wanted == "auto" else wanted == "openai"
        self._defaults = settings.default_chat_template_kwargs
        # Variables travel as keyword arguments, where these names would be taken for options.
        self._reserved = {
            *inspect.signature(tokenizer.hf.apply_chat_template).parameters,
            "messages",
            "conversations",
            "self",
        }
        self._reserved -= {"documents", "kwargs"}
        if taken := self._reserved & self._defaults.keys():
            raise StartupError(f"--default-chat-template-kwargs cannot set {min(taken)!r}; remove it.")

    def encode(self, conversation: Conversation, limits: PromptLimits, *, add_special_tokens: bool) -> list[int]:
        if self._template is None:
            raise Unsupported("This model has no chat template; use /v1/completions, or serve it with --chat-template.")
        variables = json.loads(conversation.variables_json or "{}")
        if taken := self._reserved & variables.keys():
            raise InvalidRequest(f"chat_template_kwargs cannot set {min(taken)!r}.", param="chat_template_kwargs")
        try:
            text = self._tokenizer.hf.apply_chat_template(
                [self._prepare(message) for message in json.loads(conversation.messages_json)],
                chat_template=self._template,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                tokenize=False,
                **self._defaults | variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            reason = str(error).partition("\n")[0][:300]
            raise InvalidRequest(f"The chat template refused these messages: {reason}", param="messages") from error
        return self._tokenizer.encode(
            self._tokenizer.clip(text, limits, "messages"), add_special_tokens=add_special_tokens
        )

    def _prepare(self, message: Mapping[str, Any]) -> dict[str, Any]:
        prepared, content = dict(message), message.get("content") or ""
        texts = [content] if isinstance(content, str) else [part["text"] for part in content]
        prepared["content"] = (
            [{"type": "text", "text": text} for text in texts] if self._takes_parts else "\n".join(texts)
        )
        if message["role"] == "developer" and "developer" not in (self._template or ""):
            prepared["role"] = "system"
        return prepared
