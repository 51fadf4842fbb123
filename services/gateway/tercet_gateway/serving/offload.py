"""Keeps the work that grows with a request's body off the event loop, where it would hold up every other stream."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

_LARGE_BYTES = 128 << 10
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

body_bytes = ContextVar("body_bytes", default=0)
"""The size of the body of the request that is being handled."""


async def offload(work: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
    """In a thread if the body is large. The loop gets its turns only between calls into C, so keep each one short."""
    if body_bytes.get() > _LARGE_BYTES:
        return await asyncio.to_thread(work, *args, **kwargs)
    return work(*args, **kwargs)
