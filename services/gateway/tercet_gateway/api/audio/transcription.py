"""A recording's windows run side by side, and their tokens come out in order."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tercet.v1.render_pb2 import SplitRecordingRequest, SplitRecordingResponse
from tercet_gateway.api.audio.windows import WindowRunner
from tercet_gateway.fleet.recordings import read_windows
from tercet_gateway.output.choice import Delta

_WINDOWS_AT_ONCE = 8
_Entry = TypeVar("_Entry")


@dataclass
class Window:
    start: float
    end: float
    no_speech: float = 0.0
    deltas: asyncio.Queue[Delta | Exception | None] = field(default_factory=asyncio.Queue)


class Transcription:
    def __init__(self, runner: WindowRunner) -> None:
        self.model, self.body, self.task, self.id = runner.model, runner.body, runner.task, runner.reply_id
        self.language = runner.body.language_code(runner.model.description.speech, runner.task)
        self.seconds, self.usage = 0.0, runner.usage
        self.is_cut = False  # some window's text reached the limit
        self._runner, self._tasks, self._room = runner, set[asyncio.Task[None]](), asyncio.Semaphore(_WINDOWS_AT_ONCE)
        self._windows = asyncio.Queue[Window | Exception | None]()
        runner.pipeline.callback(self._cancel)

    async def deltas(self) -> AsyncIterator[tuple[Window, Delta]]:
        """A silent window has none."""
        self._spawn(self._read(), self._windows)
        async for window in _drained(self._windows):
            async for delta in _drained(window.deltas):
                self.is_cut |= delta.finish_reason == "length"
                yield window, delta
            self._room.release()

    async def _read(self) -> None:
        request, is_first = SplitRecordingRequest(file=self.body.file, prompt=self.body.prompt), True
        self.body.file = b""  # the request has its own copy
        async with contextlib.aclosing(read_windows(self._runner.pipeline.fleet, self.model, request)) as windows:
            async for split in windows:
                self.seconds = split.end
                if not split.HasField("item"):
                    continue
                await self._room.acquire()
                window, has_listened = Window(split.start, split.end), not self.language
                if has_listened:
                    self.language, window.no_speech = await self._runner.listen(split, waits=False)
                self._spawn(self._run(window, split, has_listened, waits=has_listened or not is_first), window.deltas)
                self._windows.put_nowait(window)
                is_first = False

    async def _run(self, window: Window, split: SplitRecordingResponse, has_listened: bool, *, waits: bool) -> None:
        if self.body.response_format == "verbose_json" and not has_listened:
            _, window.no_speech = await self._runner.listen(split, waits=waits)
            waits = True
        await self._runner.transcribe(split, self.language, window.deltas.put_nowait, waits=waits)

    def _spawn(self, work: Coroutine[Any, Any, None], results: asyncio.Queue[Any]) -> None:
        """The queue's last entry says how the work ended."""

        def finish(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled():
                results.put_nowait(task.exception())

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(finish)

    def _cancel(self) -> None:
        for task in self._tasks:
            task.cancel()


async def _drained(queue: asyncio.Queue[_Entry | Exception | None]) -> AsyncIterator[_Entry]:
    while (entry := await queue.get()) is not None:
        if isinstance(entry, Exception):
            raise entry
        yield entry
