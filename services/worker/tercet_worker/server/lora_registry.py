"""The adapters that a worker serves: those of its flags, and those of the manifest as it changes."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping

from tercet.model import checkpoint
from tercet.model.fetch import fetch_lora_modules
from tercet.runtime.errors import AdapterRefused, NotFound, RequestError, StartupError, Unsupported, quoted
from tercet.runtime.settings import WorkerSettings
from tercet.v1 import worker_pb2 as pb
from tercet_worker.config import LoraWeights
from tercet_worker.executor import ipc
from tercet_worker.executor.engine_client import EngineClient
from tercet_worker.lora import peft_format, sources
from tercet_worker.lora.base_weights import BaseWeights
from tercet_worker.lora.errors import BadAdapter
from tercet_worker.lora.manifest import Entry, Manifest, UnreadableManifest
from tercet_worker.lora.peft_format import BaseModelInfo

_log = logging.getLogger(__name__)
_POLL_S, _RETRY_S = 1, 30
_GRACE_S, _MAX_RETIRED = 120, 8
"""An adapter that is unloaded stays a while, for the requests that chose it and have yet to start or to resume."""


class LoraRegistry:
    def __init__(self, settings: WorkerSettings) -> None:
        self._root = settings.lora_dir
        if self._root is not None and not self._root.is_dir():
            raise StartupError(f"--lora-dir must be a folder, and {self._root} is none; make it.")
        self.updatable = settings.allow_runtime_lora_updating and self._root is not None
        if settings.allow_runtime_lora_updating and settings.enable_lora and not self.updatable:
            raise StartupError("Adapters that are loaded at run time need a place to be kept; set --lora-dir.")
        self.listing = pb.Adapters()
        self.on_change: Callable[[], None] = lambda: None
        self._settings, self._modules = settings, fetch_lora_modules(settings)
        self._manifest = Manifest(self._root, settings.names[0]) if self._root else None
        self._static: dict[str, Entry] = {}  # those of --lora-modules, by name
        self._loaded: dict[str, float] = {}  # the digests that the engine has, and when each was last wanted
        self._text_only: set[str] = set()  # among those
        self._failed: dict[str, float] = {}  # those that could not be read, and when
        self._lock = asyncio.Lock()

    def __contains__(self, digest: str) -> bool:
        return digest in self._loaded

    async def start(self, engine: EngineClient, shapes: Mapping[str, tuple[int, int]], base: BaseWeights) -> None:
        self._engine, self._base = engine, BaseModelInfo(shapes, self._settings.max_lora_rank, base)
        for name, path, folder in self._modules:
            try:
                adapter = peft_format.read(sources.from_folder(folder, self._base.max_bytes), self._base)
            except BadAdapter as error:
                raise StartupError(f"The adapter {name} cannot be used: {error}.") from None
            self._static[name] = Entry(path=path, digest=adapter.digest)
            self._load(adapter)
        try:
            await self._sync()
        except UnreadableManifest as error:
            raise StartupError(f"{error}; mend or remove it.") from None

    async def watch_manifest(self) -> None:
        last_error = ""
        while self._manifest:
            await asyncio.sleep(_POLL_S)
            try:
                await self._sync()
                last_error = ""
            except UnreadableManifest as error:
                if last_error != (last_error := str(error)):
                    _log.error("Keeping the adapters as they are, because %s", last_error)
        await asyncio.Future()

    async def update(self, request: pb.UpdateAdaptersRequest) -> pb.Adapters:
        if not self.updatable:
            raise Unsupported("This worker takes no adapters at run time.")
        try:
            if request.HasField("load"):
                await asyncio.to_thread(self._add_entry, request.load)
            elif request.HasField("unload"):
                await asyncio.to_thread(self._remove_entry, request.unload)
            self._failed.clear()  # the change may have repaired a copy
            await self._sync()
        except BadAdapter as error:
            raise RequestError(f"The adapter cannot be used: {error}.") from None
        except (OSError, UnreadableManifest) as error:
            _log.error("Cannot change the adapters' manifest: %s", error)
            raise RequestError(
                "The manifest in --lora-dir cannot be changed; the worker's log has the cause."
            ) from None
        return self.listing

    def _add_entry(self, load: pb.LoadAdapter) -> None:
        assert self._manifest is not None
        assert self._root is not None
        if not checkpoint.is_adapter_name(load.name):
            raise AdapterRefused(f"lora_name must be {checkpoint.ADAPTER_NAME_RULE}.")
        self._check_name(load, self._manifest.entries())  # before a download, and again under the lock
        files = sources.from_request(load.path, self._root, self._base.max_bytes)
        entry = Entry(path=load.path, digest=peft_format.read(files, self._base).digest)
        with self._manifest.edit() as entries:
            self._check_name(load, entries)
            self._manifest.save_copy(entry, files)
            entries[load.name] = entry

    def _check_name(self, load: pb.LoadAdapter, entries: Mapping[str, Entry]) -> None:
        self._check_not_static(load.name)
        if load.name in entries and not load.replace:
            raise AdapterRefused(f"{quoted(load.name)} is loaded already; set load_inplace to replace it.")
        if len({*entries, *self._static, load.name}) > self._settings.max_cpu_loras:
            raise AdapterRefused(f"At most {self._settings.max_cpu_loras} adapters are loaded (--max-cpu-loras).")

    def _check_not_static(self, name: str) -> None:
        if name in self._static or name in self._settings.names:
            raise AdapterRefused(f"{quoted(name)} is named by the server's flags, and cannot be changed at run time.")

    def _remove_entry(self, name: str) -> None:
        assert self._manifest is not None
        self._check_not_static(name)
        with self._manifest.edit() as entries:
            if entries.pop(name, None) is None:
                raise NotFound(f"No adapter named {quoted(name)} is loaded.")

    async def _sync(self) -> None:
        async with self._lock:
            recorded = await asyncio.to_thread(self._manifest.entries) if self._manifest else {}
            # Those of the flags are listed first, and also win over a recorded one of the same name.
            now, wanted = time.monotonic(), self._static | recorded | self._static
            self._failed = {digest: when for digest, when in self._failed.items() if now - when < _RETRY_S}
            for name, entry in wanted.items():
                if entry.digest in self._loaded:
                    self._loaded[entry.digest] = now
                elif entry.digest not in self._failed:
                    try:
                        self._load(await asyncio.to_thread(self._read_copy, entry))
                    except BadAdapter as error:
                        _log.error("The adapter %r cannot be used: %s", name, error)
                        self._failed[entry.digest] = now
            self._publish({name: entry for name, entry in wanted.items() if entry.digest in self._loaded}, now)

    def _read_copy(self, entry: Entry) -> LoraWeights:
        assert self._manifest is not None
        adapter = peft_format.read(
            sources.from_folder(self._manifest.folder_of(entry), self._base.max_bytes), self._base
        )
        if adapter.digest != entry.digest:
            raise BadAdapter("its copy has been altered")
        return adapter

    def _load(self, adapter: LoraWeights) -> None:
        self._engine.send(ipc.EngineInput(adapters=[(adapter.digest, adapter)]))
        self._loaded[adapter.digest] = time.monotonic()
        if adapter.text_only:
            self._text_only.add(adapter.digest)

    def _publish(self, served: Mapping[str, Entry], now: float) -> None:
        unwanted = self._loaded.keys() - {entry.digest for entry in served.values()}
        recent = sorted(
            (digest for digest in unwanted if now - self._loaded[digest] < _GRACE_S), key=self._loaded.__getitem__
        )
        for digest in unwanted.difference(retired := recent[-_MAX_RETIRED:]):
            self._engine.send(ipc.EngineInput(adapters=[(digest, None)]))
            del self._loaded[digest]
            self._text_only.discard(digest)
        adapters = [
            pb.Adapter(name=name, path=entry.path, digest=entry.digest, text_only=entry.digest in self._text_only)
            for name, entry in served.items()
        ]
        listing = pb.Adapters(adapters=adapters, retired_digests=sorted(retired), version=self.listing.version)
        if listing != self.listing:
            listing.version += 1
            self.listing = listing
            self.on_change()
