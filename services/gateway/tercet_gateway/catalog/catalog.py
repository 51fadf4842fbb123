"""The models as one request sees them.

A name is a served name, an adapter's, or one that points at versions by weight. A version is a served name, with
services of its own. What a tenant may not use does not exist for it.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from tercet.runtime.errors import NotFound, RequestError, Unavailable, Unsupported, quoted
from tercet.v1.model_pb2 import TASK_GENERATE, ModelCard, Task
from tercet.v1.worker_pb2 import Adapter
from tercet_gateway.fleet.fleet import Fleet
from tercet_gateway.fleet.model import Model, task_name
from tercet_gateway.fleet.spec import Weights
from tercet_gateway.fleet.weights import draw, heaviest_first

Tasks = Collection[Task.ValueType]
ANY_TASK, GENERATE = tuple(Task.values()), (TASK_GENERATE,)


class VersionHints(NamedTuple):
    """What a caller says beside the body."""

    pin: str = ""  # the version that it must have
    session: str = ""  # names its conversation


class Target(NamedTuple):
    """What a requested name stands for."""

    name: str
    weights: Weights  # of the served names that can answer for it
    group: str = ""  # the first of the names that point at those versions, if any does
    adapters: Mapping[str, Adapter] = {}  # by served name, if the name is an adapter's


class _Choice(NamedTuple):
    target: Target
    version: str


class Catalog:
    """A request keeps the version that it first gets, even once that takes no new ones."""

    def __init__(self, fleet: Fleet, allowed: Collection[str] | None = None, hints: VersionHints | None = None) -> None:
        self._fleet, self._allowed, self.hints = fleet, allowed, hints or VersionHints()
        self._choices: dict[str | None, _Choice] = {}  # by the name as it was requested

    @property
    def version(self) -> str | None:
        """The one that answers, if the model has versions."""
        return next((version for target, version in self._choices.values() if target.group), None)

    @property
    def in_use(self) -> list[str]:
        return [choice.version for choice in self._choices.values()]

    def cards(self) -> dict[str, ModelCard]:
        """By name. One that points at versions has the heaviest's card, and they are listed last."""
        served, spec = self._fleet.cards(), self._fleet.spec
        if self._allowed is None and not (spec.weights or spec.hidden):
            return served
        reachable = self._reachable(served)
        served = {name: card for name, card in served.items() if name in reachable and name not in spec.hidden}
        if not spec.weights:
            return served
        cards, versions = {}, {version for weights in spec.weights.values() for version in weights}
        for name, weights in spec.weights.items():
            if reachable.issuperset(weights) and (known := [one for one in heaviest_first(weights) if one in served]):
                cards[name] = served[known[0]]
        # Clients take the first of the list, so a name stands where its versions' services do.
        places = [*self._fleet.expected_models]
        for name in served:
            places += [*(group for group in cards if name in spec.weights[group]), *{name} - versions]
        cards = {name: card for name, card in served.items() if name not in spec.weights} | cards
        return {name: cards[name] for name in [*places, *cards] if name in cards}

    def adapters(self) -> dict[str, tuple[str, Adapter]]:
        """By name, each with the served name of its base model; of several versions, the heaviest."""
        targets = (self._adapter_target(name, bases) for name, bases in self._fleet.adapters().items())
        return {one.name: (base := self._leading(one), one.adapters[base]) for one in targets if one}

    def leading_version(self, name: str) -> str:
        """The served name that answers for one of `cards` where no conversation is known."""
        return self._leading(Target(name, weights, name)) if (weights := self._fleet.spec.weights.get(name)) else name

    def model(self, requested: str | None, tasks: Tasks = GENERATE, *, needs_worker: bool = True) -> Model:
        """With none requested, the first that has one of the tasks."""
        if (choice := self._choices.get(requested)) is None:
            target = self._target(requested, tasks)
            choice = self._choices[requested] = _Choice(target, self._pinned(target) or self._leading(target))
        target, version = choice
        if (model := self._fleet.model(version, needs_worker=needs_worker)) is None:
            needs = "needs a render service and a worker with the same tokenizer"
            raise Unavailable(f"{version if target.group else target.name} {needs}, and has none ready.")
        _check_task(target.name, model.description.model, tasks)
        if adapter := target.adapters.get(version):
            return replace(model, name=target.name, adapter=adapter.digest, text_only=adapter.text_only)
        return model

    def versions_of(self, requested: str | None, tasks: Tasks) -> Target | None:
        """None unless the model has versions."""
        return target if self._fleet.spec.weights and (target := self._target(requested, tasks)).group else None

    def untracked_version(self, target: Target) -> str | None:
        """That a conversation which is under way, and is not remembered, is likely to have begun on."""
        return next(filter(self._fleet.weights.was_lately_alone, target.weights), None)

    def choose(self, requested: str | None, tasks: Tasks, opening: bytes, earlier: str | None) -> str:
        """The version for a conversation. `earlier` has answered it before."""
        target = self._target(requested, tasks)
        version = self._pinned(target) or self._kept(target, earlier) or draw(self._open(target), opening)
        self._choices[requested] = _Choice(target, version)
        return version

    def resume(self, name: str, card: ModelCard) -> Model:
        """For a reply that another gateway began, as `name` and on services with that card."""
        version = card.names[0]
        adapters = {} if name == version else self._fleet.adapter(name)
        if self._allowed is not None and name not in self._reachable(self._fleet.cards()):
            raise Unavailable(f"This key may no longer use {name}.")
        if name != version and version not in adapters:
            raise Unavailable(f"No worker of {version} has the adapter {name}.")
        self._choices[name] = _Choice(Target(name, {version: 1}, adapters=adapters), version)
        return self.model(name, needs_worker=False)

    def _target(self, requested: str | None, tasks: Tasks) -> Target:
        cards, groups = self.cards(), self._fleet.spec.weights
        if not (cards or self._fleet.cards()):
            raise Unavailable("No model is ready yet.")
        if (name := requested or self._default_name(cards, tasks)) in cards:
            _check_task(name, cards[name], tasks)
            if name in groups:
                return Target(name, groups[name], self._first_name(name))
            return Target(name, {name: 1}, self._group_of([name]) if groups else "")
        if target := self._adapter_target(name, self._fleet.adapter(name)):
            return target
        raise self._unknown(name, cards)

    def _pinned(self, target: Target) -> str | None:
        if not (pin := self.hints.pin) or pin in target.weights:
            return pin or None
        versions = ", ".join(target.weights)
        raise NotFound(
            f"{target.name} has no version {quoted(pin)} (X-Model-Version). It has: {versions}.", param="model"
        )

    def _kept(self, target: Target, earlier: str | None) -> str | None:
        """A conversation waits out a failure of its version. It moves only once that is being taken away."""
        if earlier is None or earlier not in target.weights:
            return None
        is_leaving = not target.weights[earlier] or self._fleet.was_stopped(earlier)
        return None if is_leaving and not self._fleet.healthy(earlier) else earlier

    def _open(self, target: Target) -> Weights:
        return self._fleet.weights.open(target.group, target.weights)

    def _leading(self, target: Target) -> str:
        return heaviest_first(self._open(target))[0]

    def _adapter_target(self, name: str, bases: Mapping[str, Adapter]) -> Target | None:
        """An adapter follows the weights of its base model, among the versions that have it."""
        spec = self._fleet.spec
        bases = {base: adapter for base, adapter in bases.items() if base not in spec.hidden}
        if not bases or (self._allowed is not None and name not in self._allowed):
            return None
        if not (group := self._group_of(bases)):
            return Target(name, {next(iter(bases)): 1}, adapters=bases)
        return Target(name, {one: weight for one, weight in spec.weights[group].items() if one in bases}, group, bases)

    def _group_of(self, versions: Collection[str]) -> str:
        groups = self._fleet.spec.weights.items()
        name = next((name for name, weights in groups if not weights.keys().isdisjoint(versions)), "")
        return name and self._first_name(name)

    def _first_name(self, name: str) -> str:
        """Of those that point at the same versions, the one that the versions are named after."""
        groups = self._fleet.spec.weights
        alike = [other for other, weights in groups.items() if weights.keys() == groups[name].keys()]
        stems = {stem for version in groups[name] for stem in (version, version.rpartition("@")[0])}
        return min(alike, key=lambda other: (other not in stems, other))

    def _reachable(self, served: Mapping[str, ModelCard]) -> set[str]:
        """Any of a model's names stands for all of them, and for its versions. An adapter and its base model do not
        stand for each other."""
        groups = self._fleet.spec.weights
        if self._allowed is None:
            return set(served).union(*groups.values())
        names = set(self._allowed)
        whole = {name for name in names if name in groups or not self._group_of([name])}  # rather than one version
        names.update([name for name, card in served.items() if not whole.isdisjoint(card.names)])
        return names.union(*(groups[name] for name in names if name in groups))

    def _default_name(self, cards: Mapping[str, ModelCard], tasks: Tasks) -> str:
        """A model that has not come yet may prove to be the first for the task, so none after it stands in."""
        allowed = self._allowed
        expected = (name for name in self._fleet.expected_models if allowed is None or name in allowed or name in cards)
        names = [*expected, *cards]
        if fitting := next((name for name in names if name not in cards or cards[name].task in tasks), None):
            return fitting
        return next(iter(names if allowed is None else [*self.adapters(), *names, *allowed]), "")

    def _unknown(self, name: str, cards: Mapping[str, ModelCard]) -> RequestError:
        """Only workers know of adapters, so any name may belong to a model whose first worker has not come yet."""
        groups, expected = self._fleet.spec.weights, self._fleet.expected_models
        if self._allowed is None or name in self._reachable(self._fleet.cards()):
            if name in expected or name in groups or self._group_of([name]):
                return Unavailable(f"{name} is still loading.")
            known = self._fleet.names_with_workers()
            if known is None or any(known.isdisjoint(groups.get(one, [one])) for one in expected):
                return Unavailable(f"No model named {quoted(name)} is ready, and some are still loading.")
        missing = f"No model named {quoted(name)} is served. " if name else ""
        names = ", ".join([*cards, *(() if self._allowed is None else self.adapters())])
        none = "The server has no model." if self._allowed is None else "This key may use none of the models."
        return NotFound(missing + (f"The models are: {names}." if names else none), param="model")


def _check_task(name: str, card: ModelCard, tasks: Tasks) -> None:
    if card.task not in tasks:
        raise Unsupported(f"{name} is served for the task {task_name(card.task)}, which this route does not take.")
