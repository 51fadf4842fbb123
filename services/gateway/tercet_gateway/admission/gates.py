"""A gate for each model, made when the model is first seen."""

import asyncio
from collections.abc import Callable, Iterable

from tercet import store
from tercet.settings import GatewaySettings
from tercet_gateway.admission.gate import LEASE_LIFE_S, Gate
from tercet_gateway.admission.ledger import Ledger, Limits


class Gates:
    def __init__(self, settings: GatewaySettings) -> None:
        self._limits = Limits(settings.max_num_queued_reqs, settings.max_num_queued_tokens)
        self._redis = store.connect(settings.redis_url) if settings.redis_url else None
        self._gates: dict[str, Gate] = {}
        self._tasks = asyncio.TaskGroup()

    def __getitem__(self, model: str) -> Gate:
        if model not in self._gates:
            ledger = Ledger(self._redis, model, self._limits, LEASE_LIFE_S) if self._redis else None
            self._gates[model] = Gate(self._limits, ledger)
            if ledger:
                self._tasks.create_task(self._gates[model].run())
        return self._gates[model]

    async def run(self, models: Callable[[], Iterable[str]]) -> None:
        """Opens gates ahead of the first request, so that an idle gateway counts among those that share the limits."""
        try:
            async with self._tasks:
                while True:
                    for model in models():
                        self[model]
                    await asyncio.sleep(1)
        finally:
            if self._redis:
                await asyncio.gather(*(gate.flush() for gate in self._gates.values()))  # the last releases
                await self._redis.aclose()
