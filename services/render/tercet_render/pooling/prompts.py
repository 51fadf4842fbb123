"""Chooses among the prompts that sentence-transformers saved with a model."""

from tercet.model.pooling.spec import PoolingSpec
from tercet.runtime.errors import InvalidRequest, quoted

_INPUT_TYPES = {"search_query": "query", "search_document": "document", "passage": "document"}
"""Other APIs' words for the two."""


def task(input_type: str) -> str:
    """`query` or `document`, or else empty."""
    return name if (name := _INPUT_TYPES.get(input_type, input_type)) in ("query", "document") else ""


def choose(spec: PoolingSpec, prompt_name: str | None, input_type: str) -> str:
    """As `encode` does for a name, and `encode_query` and `encode_document` for those types."""
    prompts = {"query": "", "document": "", **spec.prompts}
    if prompt_name is not None:
        if prompt_name and prompt_name not in prompts:
            raise _unknown("prompt_name", prompt_name, prompts)
        return prompts.get(prompt_name, "")
    if input_type in prompts.keys() - {"query", "document"}:
        return prompts[input_type]
    if task(input_type) and (prompts["query"] or prompts["document"]):
        return prompts[task(input_type)]
    if input_type and not task(input_type) and any(prompts.values()):
        raise _unknown("input_type", input_type, prompts)
    return spec.default_prompt


def _unknown(field: str, name: str, prompts: dict[str, str]) -> InvalidRequest:
    return InvalidRequest(f"{field} is {quoted(name)}; this model's prompts are: {', '.join(prompts)}.", param=field)
