"""The requests in a batch's file, which is read a little at a time."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

from tercet.runtime.batch_lines import Line, parse_line
from tercet.runtime.errors import quoted
from tercet_gateway.api.batches import files
from tercet_gateway.protocol.schema import Json
from tercet_gateway.storage.jobs import Job

MAX_LINES, _MAX_ERRORS = 50_000, 100


async def lines(job: Job, file_id: str, seen: dict[str, int] | None = None) -> AsyncIterator[tuple[int, Line]]:
    """With their numbers. `seen` gathers the custom ids, to find one that is repeated."""

    def parsed(text: bytes, first: int) -> list[tuple[int, Line]]:
        texts = enumerate(text.decode(errors="surrogateescape").split("\n"), first)
        return [
            (number, line) for number, own in texts if (line := parse_line(own, number, {} if seen is None else seen))
        ]

    held, number, most = list[bytes](), 1, job.store.settings.max_body_bytes
    async for piece in files.content(partial(job.read, files.key_of(file_id))):
        whole, newline, rest = piece.rpartition(b"\n")
        if newline:
            for pair in await asyncio.to_thread(parsed, b"".join([*held, whole]), number):
                yield pair
            held, number = [], number + piece.count(b"\n")
        held.append(rest)
        if sum(map(len, held)) > most:  # parsing it could take many times that
            message = f"Line {number}: it has more than {most} bytes (--max-body-bytes)."
            yield number, Line(None, error={"code": "line_too_long", "message": message})
            return
    for pair in await asyncio.to_thread(parsed, b"".join(held), number):
        yield pair


async def validate(job: Job, batch: Json) -> tuple[int, list[Json]]:
    """The number of requests, and what is wrong with the file. A request's body is checked when it runs."""
    total, errors = 0, list[Json]()
    async for number, line in lines(job, batch["input_file_id"], {}):
        if (total := total + 1) > MAX_LINES:
            return 0, [error("too_many_tasks", f"The file has more than {MAX_LINES} requests.")]
        if line.error:
            errors.append(error(**line.error, line=number))
        elif line.url != batch["endpoint"]:
            message = f"Line {number}: url {quoted(line.url)} is not the batch's endpoint."
            errors.append(error("url_mismatch", message, number))
        if len(errors) == _MAX_ERRORS:
            break
    return total, errors if total else [error("empty_file", "The file has no request.")]


def error(code: str, message: str, line: int | None = None) -> Json:
    return {"code": code, "message": message, "param": None, "line": line}
