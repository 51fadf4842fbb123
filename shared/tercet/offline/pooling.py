"""`embed`, `classify`, `score` and `encode` as requests, each with a group of the inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from tercet.offline import inputs
from tercet.offline.client import Client, Session, UseTqdm, map_groups, progress_bar
from tercet.offline.params import Json, PoolingParams

_INPUTS_AT_ONCE = 64


def options_for_each(params: Any, count: int, tokenization: Mapping[str, Any] | None, **given: Any) -> list[Json]:
    """`given` are a call's own keywords, which win over the params."""
    common = {name: value for name, value in given.items() if value is not None}
    common |= inputs.tokenization_fields(tokenization)
    return [vars(one or PoolingParams()) | common for one in inputs.for_each(params, count, "pooling_params")]


def pairs(queries: Any, documents: Any) -> list[Json]:
    left, right = ([side] if isinstance(side, str | Mapping) else list(side) for side in (queries, documents))
    if not (left and right) or len(left) not in (1, len(right)):
        raise ValueError(f"There are {len(left)} queries and {len(right)} documents; they must pair 1:1, 1:N or N:N.")
    left *= len(right) // len(left)
    return [{"queries": _passage(one), "documents": _passage(other)} for one, other in zip(left, right, strict=True)]


def _passage(item: Any) -> Any:
    return item["prompt"] if isinstance(item, Mapping) and item.keys() == {"prompt"} else item


def run(client: Client, path: str, items: list[Json], options: list[Json], use_tqdm: UseTqdm) -> list[Json]:
    """The reply's entry for each item, with its `token_ids`. An item has its part of each list in a request."""

    async def ask(session: Session, group: Sequence[int]) -> list[Json]:
        lists = {name: [items[index][name] for index in group] for name in items[group[0]]}
        reply = await session.ask(path, options[group[0]] | lists | {"return_token_ids": True})
        return [one | {"token_ids": ids} for one, ids in zip(reply["data"], reply["prompt_token_ids"], strict=True)]

    kinds = [(own, *map(type, item.values())) for own, item in zip(options, items, strict=True)]
    sizes = [sum(len(value) for value in item.values() if isinstance(value, str | list)) for item in items]
    with progress_bar(use_tqdm, len(items)) as bar:
        return map_groups(client, ask, kinds, sizes, most_items=_INPUTS_AT_ONCE, on_done=bar.update)
