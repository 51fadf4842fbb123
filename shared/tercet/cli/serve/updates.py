"""Adds, replaces and removes models while `tercet serve` runs.

The gateway asks several times a second which services there are, and says how it finds them. So a change goes on
through a restart of the gateway. A version is hidden from callers while it loads, and again while it drains.
"""

import asyncio
import contextlib
import itertools
import logging
import re
import threading
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tercet.cli import flags as flag_names
from tercet.cli.serve import services
from tercet.cli.serve.per_model import by_field, model_settings, per_model_fields
from tercet.cli.serve.probes import until
from tercet.cli.serve.services import ModelServices
from tercet.cli.serve.supervisor import FailedStart, Supervisor
from tercet.model.config import ModelConfig
from tercet.runtime import lifecycle
from tercet.runtime.argument_types import suggestion
from tercet.runtime.errors import Conflict, InvalidRequest, NotFound, StartupError, quoted
from tercet.runtime.settings import ServeSettings

_log = logging.getLogger(__name__)
_VERSIONED = re.compile(r"(.+)@[\w.-]+")
_COMMAND_LINE_ONLY = (
    *("trust_remote_code", "trust_request_chat_template", "allowed_local_media_path", "allowed_media_domains"),
    *("download_dir", "kv_cache_dir", "lora_dir", "nnodes", "node_rank", "headless", "master_addr", "master_port"),
)
"""These run code, open files or ports to others, or write. An admin may give them only as the command line has."""


@dataclass(eq=False)
class _Version:
    name: str  # that points at it
    served_name: str
    state: Literal["loading", "serving", "draining"]
    services: ModelServices | None = None
    task: asyncio.Task[None] | None = None  # that loads or drains it


class _Report(NamedTuple):
    revision: int = -1  # that the gateway has applied
    ready: Collection[str] = ()
    in_use: Collection[str] = ()


class ModelUpdates:
    def __init__(self, settings: ServeSettings, supervisor: Supervisor, first: Collection[ModelServices]) -> None:
        self._settings, self._supervisor = settings, supervisor
        self._versions: dict[str, _Version] = {}  # by served name
        self._weights: dict[str, dict[str, float]] = {}  # by name, and then by served name
        self._names: dict[str, str] = {}  # a model's first name, by each of them
        self._used = set[str]()  # served names, which are not made up again since conversations remember them
        self._revision, self._report = 0, _Report()
        self._tasks: set[asyncio.Task[None]] = set()
        for one in first:
            served_name, *aliases = one.settings.names
            name = _name_of(served_name) if one.settings.served_model_name else served_name
            self._serve(self._register(_Version(name, served_name, "loading", one)))
            self._names |= dict.fromkeys(aliases, name)

    async def sync(self, revision: int, ready: list[str], in_use: list[str]) -> dict[str, Any]:
        self._report = _Report(revision, ready, in_use)
        started = [(version.state, version.services) for version in self._versions.values() if version.services]
        spec = {
            **services.addresses([own for _, own in started]),
            "expected_models": list(self._names),
            "weights": {alias: self._weights[name] for alias, name in self._names.items()},
            "hidden": [name for state, own in started if state != "serving" for name in own.settings.names],
        }
        return {"revision": self._revision, "spec": spec}

    async def add(self, model: str, name: str | None, replace: bool, flags: dict[str, Any]) -> dict[str, Any]:
        served_name, given = name or model, _name_of(name) if name else model
        name = self._names.get(given, given)
        if replace and name not in self._weights:
            raise self._not_found(name)
        if name in self._weights and served_name == given:
            served_name = self._new_name(name)
            if not replace:
                raise Conflict(
                    f"{given} is served already. Replace it, or add a version with a name like {served_name}."
                )
        if (other := self._versions.get(served_name)) or served_name in self._names:
            raise Conflict(f"{served_name} is {other.state if other else 'serving'}; choose another name.")
        settings = self._settings_of(model, served_name, by_field(flags))
        version = self._register(_Version(name, served_name, "loading"))
        loading = version.task = self.spawn(self._load(version, settings))
        await asyncio.wait([loading])
        if version.state == "draining":
            raise Conflict(f"{served_name} was removed while it was loading.")
        if error := loading.exception():
            await self._drain(version)
            raise error
        replaced = list(self._weights.get(name, ())) if replace else []
        self._serve(version)
        if replaced:
            self._weights[name] = {served_name: 100}
        for old in replaced:
            self._drain(self._versions[old])
        _log.info("%s serves %s%s", served_name, model, f", in place of {', '.join(replaced)}" if replaced else "")
        return self._described(name) | {"version": served_name}

    async def remove(self, name: str, version: str | None, all_versions: bool) -> dict[str, Any]:
        if name in self._versions and self._versions[name].name != name and not version:
            name, version = self._versions[name].name, name
        name = self._names.get(name, name)
        if not (own := [one for one in self._versions.values() if one.name == name]):
            raise self._not_found(name)
        kept = [one.served_name for one in own if one.state != "draining"]
        if len(kept) > 1 and not (version or all_versions):
            raise Conflict(f"{name} has the versions {', '.join(kept)}; name one, or ask for all (--all-versions).")
        if not (leaving := [one for one in own if version in (None, one.served_name)]):
            raise _no_version(name, version or "", [one.served_name for one in own])
        gone = {one.served_name for one in leaving}
        staying = {one: weight for one, weight in self._weights.get(name, {}).items() if one not in gone}
        if staying and not any(staying.values()):
            raise Conflict(f"{version} has all the weight of {name}; give some to another version first.")
        if staying:
            self._weights[name] = staying
        elif self._weights.pop(name, None):
            self._names = {alias: first for alias, first in self._names.items() if first != name}
        await asyncio.wait([self._drain(one) for one in leaving])
        return self._described(name)

    async def set_weights(self, name: str, weights: dict[str, float]) -> dict[str, Any]:
        if name not in self._names:
            raise self._not_found(name)
        current = self._weights[name := self._names[name]]
        if unknown := weights.keys() - current:
            raise _no_version(name, min(unknown), current)
        if sum(map(bool, weights.values())) > 1 and self._model_of(name).pooling:
            reason = "its versions' outputs cannot be compared"
            raise InvalidRequest(f"{name} is a pooling model, and {reason}; give one of them all the weight.")
        self._weights[name] = dict.fromkeys(current, 0.0) | weights
        self._revision += 1
        return self._described(name)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _register(self, version: _Version) -> _Version:
        self._versions[version.served_name] = version
        self._used.add(version.served_name)
        return version

    def _serve(self, version: _Version) -> None:
        """A name's first version has all its weight."""
        weights = self._weights.setdefault(version.name, {})
        weights[version.served_name], self._names[version.name] = 0 if weights else 100, version.name
        version.state = "serving"
        self._revision += 1

    def _settings_of(self, model: str, served_name: str, own: dict[str, Any]) -> ServeSettings:
        known = per_model_fields() - {"served_model_name"}
        if unknown := own.keys() - known:
            near = suggestion(min(unknown), known)
            raise InvalidRequest(f"{quoted(min(unknown))} is not a flag of render or worker{near}.", param="flags")
        try:
            settings = model_settings(self._settings, model, own | {"served_model_name": [served_name]}, is_first=False)
            services.num_ports(settings)
        except StartupError as error:
            raise InvalidRequest(str(error)) from None
        for field in own.keys() & _COMMAND_LINE_ONLY:
            allowed = getattr(self._settings, field), ServeSettings.model_fields[field].default
            if getattr(settings, field) not in allowed:
                raise InvalidRequest(f"{flag_names.flag_name(field)} may only be as the server's command line has it.")
        return settings

    async def _load(self, version: _Version, settings: ServeSettings) -> None:
        try:
            model = await _in_daemon_thread(lambda: services.fetch(settings))
            self._check_task(version.name, model)
            busy = {gpu for one in self._versions.values() if one.services for gpu in one.services.gpus()}
            with contextlib.ExitStack() as taken:
                free = (taken.enter_context(lifecycle.listen(services.LOOPBACK, 0)) for _ in itertools.count())
                [own] = services.plan([settings], [model], (one.getsockname()[1] for one in free), busy)
            version.services, self._revision = own, self._revision + 1
            revision = self._revision

            def is_ready() -> bool:
                report = self._report
                return report.revision >= revision and version.served_name in report.ready and own.are_warm()

            await self._supervisor.start(own.children, lambda: until(is_ready))
            self._check_task(version.name, model)  # another version may have come meanwhile
        except FailedStart as error:
            raise InvalidRequest(f"{error.what}; the server's log has its reason.") from None
        except StartupError as error:
            raise InvalidRequest(str(error)) from None

    def _check_task(self, name: str, model: ModelConfig) -> None:
        if name in self._weights and (task := self._model_of(name).task) != model.task:
            raise Conflict(
                f"{name} is served for the task {task}, and this model for {model.task}; give it another name."
            )

    def _drain(self, version: _Version) -> asyncio.Task[None]:
        """It has been taken out of the weights."""

        async def drain(loading: asyncio.Task[None] | None, revision: int) -> None:
            if loading and loading.cancel():
                await asyncio.wait([loading])
            if version.services:
                names = set(version.services.settings.names)
                await until(lambda: self._report.revision >= revision and names.isdisjoint(self._report.in_use))
                children, version.services = version.services.children, None
                revision = self._revision = self._revision + 1
                await until(lambda: self._report.revision >= revision)  # or the gateway would report them lost
                await self._supervisor.stop(children)
                _log.info("%s has stopped", version.served_name)
            del self._versions[version.served_name]

        if version.state != "draining" or version.task is None:
            self._revision += 1
            version.state, version.task = "draining", self.spawn(drain(version.task, self._revision))
        return version.task

    def _model_of(self, name: str) -> ModelConfig:
        own = self._versions[next(iter(self._weights[name]))].services
        assert own
        return own.model

    def _new_name(self, name: str) -> str:
        return next(new for number in itertools.count(2) if (new := f"{name}@v{number}") not in self._used)

    def _described(self, name: str) -> dict[str, Any]:
        return {"name": name, "weights": self._weights.get(name, {})}

    def _not_found(self, name: str) -> NotFound:
        return NotFound(f"No model named {quoted(name)} is served. The models are: {', '.join(self._names) or 'none'}.")


def _name_of(served_name: str) -> str:
    return match[1] if (match := _VERSIONED.fullmatch(served_name)) else served_name


def _no_version(name: str, version: str, known: Collection[str]) -> NotFound:
    return NotFound(f"{name} has no version {quoted(version)}. It has: {', '.join(known)}.")


async def _in_daemon_thread(work: Callable[[], ModelConfig]) -> ModelConfig:
    """A download cannot be interrupted, and the server's exit must not wait for it."""
    outcome = Future[ModelConfig]()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
