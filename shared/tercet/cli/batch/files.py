"""Where a batch comes from and goes to: a file, a pipe or a URL."""

import contextlib
import hashlib
import os
import shutil
import ssl
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx

from tercet.cli.batch.results import ResultsFile
from tercet.runtime.errors import StartupError

_TIMEOUT_S = 300


def _is_url(place: str) -> bool:
    return place.startswith(("http://", "https://"))


@contextlib.contextmanager
def copy_of_input(place: str) -> Iterator[Path]:
    """It is read several times, and must not change in between. The copy has no name, so a kill leaves nothing."""
    with tempfile.TemporaryFile() as copy:
        if _is_url(place):
            with _http(place) as http, http.stream("GET", place, follow_redirects=True) as response:
                copy.writelines(response.raise_for_status().iter_bytes())
        else:
            with open(place, "rb") as source:
                shutil.copyfileobj(source, copy)
        copy.flush()
        yield Path(f"/dev/fd/{copy.fileno()}")


@contextlib.contextmanager
def open_output(place: str, folder: Path | None) -> Iterator[ResultsFile]:
    """Results for a URL or a pipe wait in `folder` until the block has ended well."""
    is_stream = place in ("/dev/stdout", "/dev/stderr") or (os.path.exists(place) and not os.path.isfile(place))
    if not (_is_url(place) or is_stream):
        with contextlib.closing(ResultsFile(Path(place))) as results:
            yield results
        return
    if os.path.isdir(place):
        raise StartupError(f"-o names the folder {place}; name a file.")
    with contextlib.ExitStack() as stack:
        folder = folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        name = hashlib.sha256(_without_secrets(place).encode()).hexdigest()[:16]
        results = stack.enter_context(contextlib.closing(ResultsFile(folder / f"batch-{name}.jsonl")))
        yield results
        with results.path.open("rb") as finished:
            if _is_url(place):
                with _http(place) as http:
                    http.put(place, content=finished).raise_for_status()
            else:
                with open(place, "ab") as target:
                    shutil.copyfileobj(finished, target)
        results.path.unlink()


@contextlib.contextmanager
def _http(url: str) -> Iterator[httpx.Client]:
    try:
        with httpx.Client(timeout=_TIMEOUT_S, verify=ssl.create_default_context()) as http:
            yield http
    except httpx.HTTPStatusError as error:
        raise StartupError(f"{_without_secrets(url)} answers with HTTP {error.response.status_code}.") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise StartupError(f"Cannot reach {_without_secrets(url)} ({error}).") from None


def _without_secrets(url: str) -> str:
    """A signed URL's query is a credential, and differs each time that it is signed."""
    scheme, _, rest = url.partition("?")[0].partition("://")
    return f"{scheme}://{rest.rpartition('@')[2]}"
