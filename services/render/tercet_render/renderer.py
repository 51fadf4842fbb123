"""What the render service does, without its transport."""

import hashlib
import json
import threading
from concurrent.futures import CancelledError
from itertools import chain
from typing import Any

from tercet.model import grammar_tokenizer, prompts, reasoning
from tercet.model.card import model_card
from tercet.model.config import ModelConfig
from tercet.model.vocabulary import Vocabulary
from tercet.runtime.errors import InvalidRequest, Unavailable
from tercet.runtime.settings import RenderSettings
from tercet.v1 import render_pb2 as pb
from tercet_render import defaults
from tercet_render.formats import factory
from tercet_render.formats.base import Chat, ChatFormat, Encoded
from tercet_render.formats.messages import images
from tercet_render.grammars import Guides
from tercet_render.labels import find_labels
from tercet_render.media import factory as media
from tercet_render.media.album import Album

_LOW_DETAIL = {"do_image_splitting": False}
_PROMPT_SETTINGS = {
    *("chat_template_content_format", "default_chat_template_kwargs", "trust_control_tokens"),
    *("exclude_tools_when_tool_choice_none", "mm_processor_kwargs"),
}


class Renderer:
    """Safe to share among threads."""

    def __init__(self, model: ModelConfig, settings: RenderSettings) -> None:
        self._model = model
        self.tokenizer, self.format = factory.load(model, settings)
        self.description = pb.DescribeResponse(
            model=model_card(model),
            eos_token_ids=defaults.eos_token_ids(model, settings, self.tokenizer.eos_token_id),
            defaults=defaults.sampling_defaults(model, settings),
            tool_parser=self.format.tool_parser,
            reasoning_parser=self.format.reasoning_parser,
            short_call_ids=self.format.short_call_ids,
            prompt_fingerprint=_prompt_fingerprint(model, settings, self.format),
        )
        self._images = media.load(model, self.tokenizer, settings)
        if self._images:
            self.description.image_token_id = self._images.token_id
        self.token_table = self.tokenizer.vocabulary(model.vocab_size)
        self.token_table.tokenizer_fingerprint = model.tokenizer_fingerprint
        self._vocabulary = Vocabulary(self.token_table)
        if not model.pooling and (labels := find_labels(self.tokenizer, self.format, self._vocabulary)):
            self.description.labels.CopyFrom(labels)
        self._guides = Guides(
            None if model.pooling else grammar_tokenizer.load(model.tokenizer_folder, model.vocab_size),
            self._vocabulary,
            self.description,
        )

    def encode(self, request: pb.EncodeRequest, cancelled: threading.Event | None = None) -> pb.EncodeResponse:
        """Once `cancelled` is set, it raises `CancelledError` before the next prompt or image."""
        if request.tokenizer_fingerprint != self._model.tokenizer_fingerprint:
            raise Unavailable("The render service has changed its tokenizer.")
        cancelled = cancelled or threading.Event()
        album = self._album(request, cancelled)
        response = pb.EncodeResponse(tiles=album.tiles if album else ())
        for index, given in enumerate(request.inputs):
            if cancelled.is_set():
                raise CancelledError
            field = "prompt" if given.WhichOneof("input") in ("text", "tokens") else "messages"
            with prompts.prefix_errors_with_index(
                "questions" if given.HasField("ending") else field, index, len(request.inputs)
            ):
                response.prompts.append(self._prompt(given, field, request, album))
        budget = request.thinking_token_budget if request.HasField("thinking_token_budget") else None
        if request.HasField("constraint") or budget is not None:
            for state in {prompt.reasoning for prompt in response.prompts}:
                response.guides[state].CopyFrom(self._guides.make(request.constraint, budget, state))
        for word in request.bad_words:
            bare = word.lstrip()
            for spelling in (bare, f" {bare}") if bare else (word,):
                if token_ids := self._known(self.tokenizer.encode(spelling), "bad_words"):
                    response.bad_words.add(token_ids=token_ids)
        return response

    def _album(self, request: pb.EncodeRequest, cancelled: threading.Event) -> Album | None:
        if self._images is None:
            if request.images:
                raise InvalidRequest("This model is served for text alone, and takes no images.", param="messages")
            return None
        options = self._images.options(json.loads(request.image_options_json or "{}"))
        if not request.images:
            return None
        shown = [images(_messages(given, request)) for given in request.inputs]
        low = set(request.low_detail_images)
        wanted = [(url, options | _LOW_DETAIL if index in low else options) for index, url in enumerate(request.images)]
        return self._images.load(wanted, shown, request.limits, cancelled)

    def _prompt(self, given: pb.Input, field: str, request: pb.EncodeRequest, album: Album | None) -> pb.Prompt:
        token_ids, offsets = self._tokenize(given, request, album)
        prompt = prompts.fit(self._known(token_ids, field), request.limits, field)
        kept, parser = prompt.token_ids[:], self.format.reasoning_parser
        continues = request.chat.continue_final_message and bool(_messages(given, request)[-1].get("content"))
        prompt.reasoning = request.reasoning or reasoning.state_after(
            kept, parser, self._vocabulary, continues=continues
        )
        if offsets and not prompt.truncated:  # a text that is to be truncated may have been clipped first
            prompt.offsets.extend(chain.from_iterable(offsets))
        if request.return_pieces:
            spelled = [album.image_token_id if album and token_id < 0 else token_id for token_id in kept]
            prompt.pieces.extend(self.tokenizer.pieces(spelled))
        return prompt

    def _tokenize(self, given: pb.Input, request: pb.EncodeRequest, album: Album | None) -> Encoded:
        if given.HasField("tokens"):
            return Encoded(given.tokens.token_ids[:])
        if not given.HasField("text"):
            chat = _chat(given, request, album.image_token if album else "")
            encoded = self.format.encode(chat, request.limits)
            return Encoded(album.place(encoded.token_ids, images(chat.messages), request.limits)) if album else encoded
        text = self.tokenizer.clip(given.text, request.limits, "prompt")
        if request.return_offsets:
            return self.tokenizer.encode_with_offsets(text, add_special_tokens=request.add_special_tokens)
        return Encoded(self.tokenizer.encode(text, add_special_tokens=request.add_special_tokens))

    def _known(self, token_ids: list[int], field: str) -> list[int]:
        """Some tokenizers have added tokens that the model has no embedding for."""
        if token_ids and max(token_ids) >= self._model.vocab_size:
            raise InvalidRequest(f"{field} holds token {max(token_ids)}, which the model does not know.", param=field)
        return token_ids


def _prompt_fingerprint(model: ModelConfig, settings: RenderSettings, chat_format: ChatFormat) -> str:
    pictures = model.vision
    parts = [
        type(chat_format).__name__,
        chat_format.template_texts,
        settings.model_dump(include=_PROMPT_SETTINGS),
        pictures and pictures.processor,
        repr(model.pooling),
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _messages(given: pb.Input, request: pb.EncodeRequest) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = json.loads(given.messages_json or request.opening_json)
    if given.HasField("ending"):
        if isinstance(content := messages[-1]["content"], str):
            messages[-1]["content"] += given.ending
        else:
            content[-1]["text"] += given.ending
    return messages


def _chat(given: pb.Input, request: pb.EncodeRequest, image_token: str) -> Chat:
    options = request.chat
    return Chat(
        messages=_messages(given, request),
        tools=json.loads(options.tools_json or "[]"),
        tool_choice=options.tool_choice or pb.TOOL_CHOICE_NONE,
        tool_name=options.tool_name,
        documents=json.loads(options.documents_json or "null"),
        variables=json.loads(options.variables_json or "{}"),
        reasoning_effort=options.reasoning_effort,
        template=options.template if options.HasField("template") else None,
        add_generation_prompt=options.add_generation_prompt,
        continue_final_message=options.continue_final_message,
        add_special_tokens=request.add_special_tokens,
        return_offsets=request.return_offsets,
        image_token=image_token,
    )
