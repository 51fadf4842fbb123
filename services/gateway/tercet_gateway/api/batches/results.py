"""A batch's two files of results. They are also the record of which lines are done."""

import asyncio
import json
import re
from dataclasses import dataclass
from functools import partial

import orjson

from tercet_gateway.api.batches import files
from tercet_gateway.protocol.schema import Json
from tercet_gateway.storage import ids
from tercet_gateway.storage.jobs import Job
from tercet_gateway.storage.store import Key, Write

_LINE_NUMBER = re.compile(rb'\{"id":"batch_req_\w+_(\d+)"')


@dataclass
class _File:
    key: Key
    count: int = 0
    size: int = 0


class Results:
    def __init__(self, job: Job) -> None:
        self.done: set[int] = set()  # of the lines, when this gateway took the batch
        self._job, self._writing = job, asyncio.Lock()
        self._files = {
            role: _File(Key(files.KIND, ids.derived_name(job.key.name, role))) for role in ("output", "error")
        }

    @property
    def keys(self) -> list[Key]:
        return [file.key for file in self._files.values()]

    @property
    def counts(self) -> dict[str, int]:
        return {"completed": self._files["output"].count, "failed": self._files["error"].count}

    def id_of(self, number: int) -> str:
        return f"batch_req_{self._job.key.name}_{number}"

    async def load(self) -> None:
        for file in self._files.values():
            if await self._job.read(file.key):
                async for entry in files.content(partial(self._job.read, file.key)):
                    self.done.update(map(int, _LINE_NUMBER.findall(entry, 0, 80)))
                    file.count, file.size = file.count + 1, file.size + len(entry)

    async def add(self, number: int, custom_id: str | None, response: Json | None, error: Json | None = None) -> None:
        file = self._files["output" if response and response["status_code"] == 200 else "error"]
        custom = orjson.Fragment(json.dumps(custom_id))  # it may hold half an emoji
        entry = orjson.dumps({"id": self.id_of(number), "custom_id": custom, "response": response, "error": error})
        async with self._writing:
            write = Write(file.key, entries=[entry + b"\n"], at=file.count, owner=self._job.owner, despite_cancel=True)
            await self._job.write(write)
            file.count, file.size = file.count + 1, file.size + len(entry) + 1

    async def publish(self, batch_id: str, ttl_s: float) -> Json:
        """Returns the batch's fields that name them."""
        named = {}
        for role, file in self._files.items():
            if file.count:
                description = files.describe(file.key, f"{batch_id}_{role}.jsonl", "batch_output", file.size, ttl_s)
                fields, named[f"{role}_file_id"] = {"file": orjson.dumps(description)}, description["id"]
                await self._job.write(
                    Write(file.key, fields, expects=file.count, ttl_s=ttl_s, despite_cancel=True, despite_limits=True)
                )
        return named
