"""The fleet as a tenant with a list of models sees it. A model that is not on the list does not exist."""

from collections.abc import Collection, Mapping
from typing import Any

from tercet.runtime.errors import NotFound, Unavailable, quoted
from tercet.v1.model_pb2 import TASK_GENERATE, ModelCard, Task
from tercet.v1.worker_pb2 import Adapter
from tercet_gateway.fleet.fleet import Fleet
from tercet_gateway.fleet.model import Model


class LimitedFleet(Fleet):
    """Any of a model's names stands for all of them. An adapter and its base model do not stand for each other."""

    def __init__(self, whole: Fleet, names: tuple[str, ...]) -> None:
        self._whole, self._names = whole, names

    def __getattr__(self, name: str) -> Any:
        """It has no state of its own."""
        return getattr(self._whole, name)

    def cards(self) -> dict[str, ModelCard]:
        listed = set(self._names)
        return {name: card for name, card in self._whole.cards().items() if not listed.isdisjoint(card.names)}

    def adapters(self) -> dict[str, tuple[str, Adapter]]:
        return {name: adapter for name, adapter in self._whole.adapters().items() if name in self._names}

    def model(
        self, requested: str | None, tasks: Collection[Task.ValueType] = (TASK_GENERATE,), *, needs_worker: bool = True
    ) -> Model:
        if not self._whole.cards():
            raise Unavailable("No model is ready yet.")
        cards = self.cards()
        name = requested or self._default_name(cards, tasks)
        if name in cards or name in self._names:
            try:
                return self._whole.model(name, tasks, needs_worker=needs_worker)
            except NotFound:  # which lists every model
                pass
        raise self._not_found(name)

    def _default_name(self, cards: Mapping[str, ModelCard], tasks: Collection[Task.ValueType]) -> str:
        """As for any caller, of the listed models. Failing those, a listed adapter."""
        names = [*(name for name in self._settings.expected_models if name in cards or name in self._names), *cards]
        fitting = (name for name in names if name not in cards or cards[name].task in tasks)
        return next(fitting, None) or next(iter([*self.adapters(), *names, *self._names]), "")

    def _not_found(self, name: str) -> NotFound:
        missing = f"No model named {quoted(name)} is served. " if name else ""
        names = ", ".join([*self.cards(), *self.adapters()])
        known = f"The models are: {names}." if names else "This key may use none of the models."
        return NotFound(missing + known, param="model")
