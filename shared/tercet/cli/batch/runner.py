"""Sends a file's requests to a gateway, a bounded number at a time."""

import asyncio
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from tqdm import tqdm

from tercet.cli.batch.results import ResultsFile
from tercet.cli.terminal import one_line, print_note
from tercet.runtime import batch_lines
from tercet.runtime.batch_lines import Line
from tercet.runtime.errors import StartupError

_BUSY = 429, 502, 503, 504
_PATIENCE_S = 600
"""How long a gateway may give no result, while it is busy or out of reach, before the run stops."""


class Target(NamedTuple):
    url: str
    api_key: str
    concurrency: int


class BatchRunner:
    def __init__(self, source: Path, results: ResultsFile, target: Target) -> None:
        self._source, self._results, self._target = source, results, target
        self._versions: dict[str, str] = {}
        self._last_result, self.finished = 0.0, False

    async def run(self) -> None:
        """On return, the file has one result for each line, in the lines' order."""
        self._last_result = time.monotonic()
        headers = {"Authorization": f"Bearer {self._target.api_key}"} if self._target.api_key else {}
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_connect=10)
        async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as self._http:
            await self._fetch_versions()
            result_ids = dict.fromkeys(map(self._result_id, batch_lines.read_lines(self._source)))
            if backup := self._results.take_over(result_ids):
                print_note(f"The output held more than these requests' results from these models; see {backup}.")
            if done := len(self._results):
                print_note(f"{done} of {len(result_ids)} results are there from an earlier run, and are kept.")
            pending = (
                line for line in batch_lines.read_lines(self._source) if self._result_id(line) not in self._results
            )
            with tqdm(total=len(result_ids), initial=done, unit=" requests", desc="Batch", mininterval=1) as progress:
                try:
                    async with asyncio.TaskGroup() as group:
                        for _ in range(min(self._target.concurrency, len(result_ids) - done)):
                            group.create_task(self._work_through(pending, progress))
                except ExceptionGroup as errors:
                    raise errors.exceptions[0] from None
        self._results.rewrite(result_ids)
        self.finished = True

    def _result_id(self, line: Line) -> str:
        """A line that names no model, or an unknown one, depends on which are served."""
        return line.result_id("" if line.error else self._versions.get(line.model) or self._versions[""])

    async def _fetch_versions(self) -> None:
        waiting = False
        while True:
            response = await self._request("GET", "/v1/models", None, retry=waiting)
            try:
                self._versions = _versions_of({card["id"]: card for card in response["body"]["data"]})
            except (LookupError, TypeError):
                raise StartupError(f"{self._target.url} is not a Tercet of this version; check --url.") from None
            if self._versions and all(self._versions.values()):
                self._versions[""] = json.dumps(self._versions, sort_keys=True)
                return
            if not waiting:
                print_note(f"Waiting for the models at {self._target.url} to be ready.")
            waiting = True
            await self._pause("a model is not ready", 1)

    async def _work_through(self, pending: Iterator[Line], progress: "tqdm[Any]") -> None:
        for line in pending:
            response = None if line.error else await self._request("POST", line.url, line.body)
            self._results.add(batch_lines.result(line, self._result_id(line), response))
            self._last_result = time.monotonic()
            progress.update()

    async def _request(self, method: str, path: str, body: bytes | None, *, retry: bool = True) -> dict[str, Any]:
        """A failure that is not the request's own is never its result: it is tried again, or stops the run."""
        url, headers = self._target.url + path, {"Content-Type": "application/json"}
        while True:
            try:
                async with self._http.request(method, url, data=body, headers=headers, allow_redirects=False) as reply:
                    text = await reply.text("utf-8", "replace")
            except (aiohttp.ClientError, TimeoutError) as error:
                if not retry:
                    raise StartupError(f"Cannot reach {self._target.url} ({one_line(error)}); check --url.") from None
                await self._pause(error, 1)
                continue
            if reply.status == 401:
                raise StartupError(f"{self._target.url} wants another API key; give --api-key, or set TERCET_API_KEY.")
            if reply.status not in _BUSY:
                request_id = reply.headers.get("X-Request-Id", "")
                return {"status_code": reply.status, "request_id": request_id, "body": _decoded(text)}
            delay = reply.headers.get("Retry-After", "")
            await self._pause(f"HTTP {reply.status}: {text}", min(int(delay), 60) if delay.isdecimal() else 1)

    async def _pause(self, cause: object, seconds: float) -> None:
        if time.monotonic() - self._last_result > _PATIENCE_S:
            problem = f"{self._target.url} has given no result for {_PATIENCE_S} s ({one_line(cause)})"
            raise StartupError(f"{problem}; the same command goes on from here.")
        await asyncio.sleep(seconds * random.uniform(1, 1.5))


def _versions_of(cards: dict[str, Any]) -> dict[str, str]:
    """A model that is split has its results from all the versions that have weight, and so have its adapters."""
    versions = {}
    for name, card in cards.items():
        base = card["parent"] and next(
            (one for one in cards.values() if card["parent"] in one.get("weights", ())), None
        )
        weights = (base or card).get("weights", {})
        shares = {one: [weight, cards.get(one, {}).get("version")] for one, weight in weights.items() if weight}
        is_split = card["version"] and len(shares) > 1
        versions[name] = json.dumps([card["version"], shares], sort_keys=True) if is_split else card["version"]
    return versions


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # from a proxy
        return {"error": {"message": one_line(text)}}
