"""The shapes in which a script gives prompts, and what a request needs in their place."""

import base64
import io
import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from tercet.offline import media
from tercet.offline.params import Json


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[Json]  # for "image", "video" or "audio": one item, or a list with one for each marker
    multi_modal_uuids: NotRequired[Json]  # no effect, since the content is hashed
    mm_processor_kwargs: NotRequired[Json]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only to be shown in the result
    cache_salt: NotRequired[str]


class EmbedsPrompt(TypedDict):
    prompt_embeds: Any  # a torch.Tensor with a row for each token
    cache_salt: NotRequired[str]


Prompt = str | list[int] | TextPrompt | TokensPrompt | EmbedsPrompt
_TOKENIZATION = "add_special_tokens", "truncate_prompt_tokens", "truncation_side"


def read_prompts(prompts: Any, keys: Collection[str]) -> list[Json]:
    """One prompt or many, each as a dict that has only these keys."""
    items = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    items = [items] if items and isinstance(items[0], numbers.Integral) else items
    return [_read_prompt(item, f"prompts[{index}]", keys) for index, item in enumerate(items)]


def _read_prompt(item: Any, place: str, keys: Collection[str]) -> Json:
    if isinstance(item, str):
        return {"prompt": item}
    if isinstance(item, Sequence):
        item = {"prompt_token_ids": item}
    if not isinstance(item, Mapping):
        raise TypeError(f"{place} is a {type(item).__name__}; give a string, a list of token ids or a dict.")
    prompt = {key: value for key, value in item.items() if value is not None}
    if refused := [key for key, value in prompt.items() if key not in keys and value != {}]:
        raise ValueError(f"{place} has {refused[0]!r}, which this call does not take.")
    if prompt.get("multi_modal_data") and prompt.keys() & {"prompt_token_ids", "prompt_embeds"}:
        raise ValueError(f"{place} has multi_modal_data, which needs a prompt that is text.")
    if "prompt_token_ids" in prompt:
        prompt["prompt_token_ids"] = list(prompt["prompt_token_ids"])
        if not all(isinstance(token_id, int | numbers.Integral) for token_id in prompt["prompt_token_ids"]):
            raise TypeError(f"{place} holds something other than token ids.")
    elif "prompt_embeds" not in prompt and not isinstance(prompt.get("prompt"), str):
        raise TypeError(f"{place} needs a string in `prompt`, or `prompt_token_ids`.")
    return prompt


def for_each(value: Any, count: int, name: str) -> list[Any]:
    """From one value for all the prompts, or a list with one for each."""
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} items for {count} prompts; give one, or one for each.")
    return list(value)


def tokenization_fields(options: Mapping[str, Any] | None) -> Json:
    fields = dict(options or {})
    if fields.get("truncation") in (True, "longest_first"):  # as transformers spells it
        del fields["truncation"]
        fields = {"truncate_prompt_tokens": fields.pop("max_length", -1), "truncation_side": "right"} | fields
    if refused := [name for name, value in fields.items() if name not in _TOKENIZATION and value]:
        raise ValueError(f"tokenization_kwargs cannot have {refused[0]!r}; it takes {', '.join(_TOKENIZATION)}.")
    return {name: value for name, value in fields.items() if name in _TOKENIZATION and value is not None}


def load_chat_template(chat_template: str | os.PathLike[str] | None, *, is_literal: bool = False) -> str | None:
    """From a file, unless it is a template already."""
    if chat_template is None or (isinstance(chat_template, str) and (is_literal or set(chat_template) & set("{}\n"))):
        return chat_template
    try:
        return Path(chat_template).read_text()
    except OSError as error:
        raise ValueError(f"The chat template {chat_template} cannot be read: {error.strerror}.") from None


def saved_tensor(tensor: Any) -> str:
    import torch

    torch.save(tensor.detach().cpu().clone(), file := io.BytesIO())  # a view would be saved with all of its storage
    return base64.b64encode(file.getvalue()).decode()


def to_json(value: Any) -> Any:
    """For the values that JSON has no form of."""
    if url := media.data_url(value):
        return url
    if hasattr(value, "tolist"):  # numpy's and torch's
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset | range):
        return list(value)
    raise TypeError(f"A {type(value).__name__} cannot be written as JSON.")
