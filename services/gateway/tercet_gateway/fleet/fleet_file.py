"""Keeps a fleet as --fleet-file describes it."""

import asyncio
import logging
from pathlib import Path

from tercet.runtime.errors import StartupError
from tercet_gateway.fleet import spec
from tercet_gateway.fleet.fleet import Fleet

_log = logging.getLogger(__name__)
_POLL_S = 0.5
_LINGER_S = 2
"""An address that leaves the file is kept for this long, for the requests that have just chosen its version."""


def read(path: Path) -> spec.FleetSpec:
    """Raises `ValueError`, with the path in it."""
    try:
        with path.open("rb") as file:
            return spec.parse(file.read(spec.MAX_BYTES + 1))
    except OSError as error:
        raise ValueError(f"Cannot read the fleet file {path} ({error.strerror})") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


class FleetFile:
    def __init__(self, path: Path, fleet: Fleet) -> None:
        self._path, self._fleet = path, fleet
        try:
            self._applied: spec.FleetSpec | str = read(path)
        except ValueError as error:
            raise StartupError(f"{error}.") from None
        fleet.apply(self._applied)

    @property
    def stale(self) -> bool:
        """The file has a mistake, so what it said before stands."""
        return isinstance(self._applied, str)

    async def follow(self) -> None:
        """A change applies when it is seen twice, since half of a file can be valid."""
        seen, in_force = self._applied, self._fleet.spec
        while True:
            await asyncio.sleep(_POLL_S)
            before, seen = seen, await asyncio.to_thread(self._spec_or_mistake)
            if not before == seen != self._applied:
                continue
            self._applied = seen
            if isinstance(seen, str):
                _log.error("%s. What it said before stands", seen)
                continue
            both = {name: [*getattr(seen, name), *getattr(in_force, name)] for name in ("render", "workers")}
            self._fleet.apply(seen.model_copy(update=both))
            if set(both["render"] + both["workers"]) > set(seen.render + seen.workers):
                await asyncio.sleep(_LINGER_S)
            self._fleet.apply(in_force := seen)

    def _spec_or_mistake(self) -> spec.FleetSpec | str:
        try:
            return read(self._path)
        except ValueError as error:
            return str(error)
