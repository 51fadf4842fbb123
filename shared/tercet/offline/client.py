"""Sends a call's requests to the server, a bounded number at a time, from any thread."""

import asyncio
import concurrent.futures
import contextlib
import random
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any, TypeVar

import aiohttp
import orjson
from tqdm.auto import tqdm

from tercet.offline.inputs import to_json
from tercet.offline.params import Json
from tercet.offline.server import Server

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
UseTqdm = bool | Callable[..., Any]

_PATIENCE_S = 600
"""How long the server may answer none of a call's requests, while it is busy or a service starts again."""
_GROUP_CHARS = 1 << 18


class Session:
    def __init__(self, server: Server, http: aiohttp.ClientSession) -> None:
        self._server, self._http, self._last_answer = server, http, time.monotonic()

    async def ask(self, path: str, body: Json | None = None) -> Any:
        """A refusal is a ValueError, and a failure a RuntimeError. Without a body it is a GET."""
        data = None if body is None else orjson.dumps(body, default=to_json, option=orjson.OPT_NON_STR_KEYS)
        while True:
            try:
                async with self._http.request("GET" if body is None else "POST", path, data=data) as reply:
                    content = await reply.read()
            except aiohttp.ClientError as error:
                await self._pause(repr(error))
                continue
            if reply.status == 200:
                self._last_answer = time.monotonic()
                return orjson.loads(content) if reply.content_type == "application/json" else content
            if reply.status != 503:
                self._server.check()
                raise (RuntimeError if reply.status == 500 else ValueError)(_message(content))
            await self._pause(_message(content))

    async def _pause(self, cause: str) -> None:
        self._server.check()
        if time.monotonic() - self._last_answer > _PATIENCE_S:
            raise RuntimeError(f"The model has given no result for {_PATIENCE_S} s: {cause}")
        await asyncio.sleep(random.uniform(0.5, 1))


def _message(content: bytes) -> str:
    try:
        return str(orjson.loads(content)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return content.decode(errors="replace")


class Client:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.concurrency: int = 2 * server.settings["num_workers"] * server.settings["max_num_seqs"]
        """So that a sequence is waiting for each place in a step."""

    def ask(self, path: str, body: Json | None = None) -> Any:
        return _run(lambda: self._map(lambda session, _: session.ask(path, body), [None], 1))[0]

    def map(
        self, work: Callable[[Session, _Item], Awaitable[_Result]], items: Sequence[_Item], most: int | None = None
    ) -> list[_Result]:
        """In the items' order. An error or Ctrl-C closes every connection, which aborts the requests."""
        return _run(lambda: self._map(work, items, most or self.concurrency))

    async def _map(
        self, work: Callable[[Session, _Item], Awaitable[_Result]], items: Sequence[_Item], most: int
    ) -> list[_Result]:
        self._server.check()
        results: list[Any] = [None] * len(items)
        pending = enumerate(items)

        async def work_through(session: Session) -> None:
            for index, item in pending:
                results[index] = await work(session, item)

        headers = {"Authorization": f"Bearer {self._server.api_key}", "Content-Type": "application/json"}
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(
            self._server.url, connector=connector, headers=headers, timeout=timeout, trust_env=False
        ) as http:
            session = Session(self._server, http)
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(min(most, len(items))):
                        group.create_task(work_through(session))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return results


def _run(start: Callable[[], Coroutine[Any, Any, _Result]]) -> _Result:
    """In a thread and a loop of its own, since the caller's may have a loop running, as a notebook's does."""
    outcome: concurrent.futures.Future[_Result] = concurrent.futures.Future()
    abandoned: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def until_abandoned() -> _Result:
        task = asyncio.ensure_future(start())
        asyncio.wrap_future(abandoned).add_done_callback(lambda _: task.cancel())
        return await task

    def run() -> None:
        try:
            with asyncio.Runner() as runner:
                result = runner.run(until_abandoned())
            outcome.set_result(result)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="tercet-call", daemon=True).start()
    try:
        error = outcome.exception()
    finally:
        if not outcome.done():
            with contextlib.suppress(RuntimeError):  # the loop has just closed
                abandoned.set_result(None)
            concurrent.futures.wait([outcome])
    if error and type(error) in (ValueError, RuntimeError, TypeError):
        # A new one, since the loop's is in a cycle, and its traceback would keep the LLM alive after `del`.
        raise type(error)(*error.args)
    return outcome.result()


@contextlib.contextmanager
def naming(index: int, count: int) -> Iterator[None]:
    """Where there are several prompts, an error says whose it is."""
    try:
        yield
    except (ValueError, RuntimeError) as error:
        if count > 1:
            error.args = (f"prompts[{index}]: {error}",)
        raise


def map_groups(
    client: Client,
    ask: Callable[[Session, Sequence[int]], Awaitable[list[_Result]]],
    kinds: Sequence[object],
    sizes: Sequence[int],
    *,
    most_items: int,
    on_done: Callable[[int], object] = lambda _: None,
) -> list[_Result]:
    """For routes that take many prompts at once. `ask` gets the indices of neighbours whose `kinds` are equal."""
    groups: list[list[int]] = []
    total = 0
    for index, (kind, size) in enumerate(zip(kinds, sizes, strict=True)):
        if not groups or kind != kinds[index - 1] or len(groups[-1]) == most_items or total + size > _GROUP_CHARS:
            groups.append([])
            total = 0
        groups[-1].append(index)
        total += size

    async def work(session: Session, group: list[int]) -> list[_Result]:
        try:
            results = await ask(session, group)
        except ValueError:  # one by one, to name the prompt by its place in the whole call
            results = []
            for index in group:
                with naming(index, len(kinds)):
                    results += await ask(session, [index])
        on_done(len(group))
        return results

    most = max(4, 2 * client.concurrency * len(groups) // max(1, len(kinds)))
    return [result for results in client.map(work, groups, most) for result in results]


@contextlib.contextmanager
def progress_bar(use_tqdm: UseTqdm, total: int, description: str = "Processed prompts") -> Iterator[Any]:
    make: Callable[..., Any] = use_tqdm if callable(use_tqdm) else tqdm
    options = {} if use_tqdm else {"disable": True}
    with contextlib.closing(make(total=total, desc=description, dynamic_ncols=True, **options)) as bar:
        yield bar
