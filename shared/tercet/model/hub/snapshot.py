"""Copies files from the Hugging Face hub, or a mirror of it, into the hub's usual cache.

Files are asked for by name, so a listing only saves requests. The names that a commit is known to have are recorded
before they are downloaded, which is how a whole copy is told from a partial one when the hub cannot be asked:

    CACHE/models--OWNER--NAME/.tercet/COMMIT.json   {"version": 1, "files": [NAME, ...]}

Of a large file whose header is all that is needed, only the start is kept:

    CACHE/models--OWNER--NAME/.tercet/starts-v1/snapshots/COMMIT/NAME
"""

import contextlib
import json
import logging
import re
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from tercet.model.checkpoint import write_atomically
from tercet.model.gguf.file_names import is_gguf
from tercet.model.hub.client import FAILURES, describe_failure, is_absence, is_name, is_refusal, read
from tercet.runtime.errors import StartupError

_log = logging.getLogger(__name__)
_COMMIT = re.compile("[0-9a-f]{40}")
_MAIN_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json", "tekken.json")
# HF_HUB_ETAG_TIMEOUT may be very long, for a mirror's large files. It does not apply to these waits.
_WAIT_WITH_A_COPY_S, _FIRST_WAIT_S = 5, 30
_RETRY_WAITS_S = (1, 3)
_THREADS = 8
_CHECK_THE_NAME = "check the name, --revision and HF_TOKEN"
_ONLY_SAFETENSORS = "give a checkpoint in that format or in GGUF, as .bin weights are not supported"
_FIRST_READ_BYTES = 4 << 20
LISTING = "list of files"
"""In place of a name, in a `MissingFile`."""
_Gathered = TypeVar("_Gathered")


class MissingFile(Exception):
    """A snapshot lacks the file of this name."""


class _Repository(NamedTuple):
    name: str
    cache: Path

    @property
    def folder(self) -> Path:
        return self.cache / repo_folder_name(repo_id=self.name, repo_type="model")


class Snapshot:
    """What the cache has of one commit."""

    can_download = False

    def __init__(self, repository: _Repository, commit: str) -> None:
        self._repository, self.name, self.commit = repository, repository.name, commit
        self.folder = repository.folder / "snapshots" / commit
        self._record = repository.folder / ".tercet" / f"{commit}.json"
        self._starts = self._record.parent / "starts-v1" / "snapshots" / commit
        self.known: set[str] = set()  # the names that the commit is known to have
        with contextlib.suppress(OSError, ValueError, KeyError):
            if (record := json.loads(self._record.read_bytes()))["version"] == 1:
                self.known.update(record["files"])
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):  # which other programs leave
            tree = hf.get_cached_repo_tree(repository.name, revision=commit, cache_dir=repository.cache)
            self.known.update(file.path for file in tree)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def get(self, name: str) -> bool:
        """False if the commit has no such file."""
        if name in self.known and not self.has(name):
            raise MissingFile(name)
        return self.has(name)

    def require(self, names: Iterable[str]) -> None:
        names = list(names)
        for name, found in zip(names, _in_parallel(self.get, names), strict=True):
            if not found:
                raise MissingFile(name)

    def fetch_if_present(self, names: Collection[str]) -> None:
        """Small files that the commit may or may not have, and that count if it does."""
        for name in names:
            self.get(name)

    def fetch_optional(self, names: Collection[str]) -> None:
        """As `fetch_if_present`, for files that a snapshot is whole without."""

    def start_of(self, name: str, is_enough: Callable[[Path], bool]) -> Path:
        """A file that has enough of this one's first bytes, or else all of them."""
        for folder in (self.folder, self._starts):
            if (folder / name).is_file():
                return folder / name
        raise MissingFile(name)


class _RemoteSnapshot(Snapshot):
    """A snapshot that asks the hub for what it lacks."""

    can_download = True

    def __init__(self, repository: _Repository, commit: str, listing: set[str], *, has_fallback: bool) -> None:
        super().__init__(repository, commit)
        self._has_fallback = has_fallback
        self._listed = not listing.isdisjoint(_MAIN_FILES) or any(map(is_gguf, listing))
        self.known |= listing if self._listed else self._tree()
        self._save_record()

    def _tree(self) -> set[str]:
        """The first page of the other kind of listing, for names that cannot be guessed."""
        url = f"{constants.ENDPOINT}/api/models/{self._repository.name}/tree/{self.commit}?recursive=true"
        try:
            response = hf.get_session().get(url, headers=build_hf_headers(), timeout=_WAIT_WITH_A_COPY_S)
            return {entry["path"] for entry in response.raise_for_status().json()}
        except (*FAILURES, ValueError, KeyError, TypeError):
            return set()

    def _save_record(self) -> None:
        _write(self._record, json.dumps({"version": 1, "files": sorted(self.known)}).encode())

    def _may_exist(self, name: str) -> bool:
        return name in self.known or not self._listed

    def _exists(self, name: str) -> bool:
        timeout_s = _WAIT_WITH_A_COPY_S if self._has_fallback else constants.HF_HUB_ETAG_TIMEOUT
        return bool(_commit_of(self._repository.name, name, self.commit, timeout_s, not self._has_fallback))

    def get(self, name: str) -> bool:
        # The client asks whether it exists too, but may wait much longer for the answer.
        if not self.has(name) and self._may_exist(name) and (not self._has_fallback or self._exists(name)):
            try:
                hf.hf_hub_download(self._repository.name, name, revision=self.commit, cache_dir=self._repository.cache)
            except FAILURES as error:
                if not is_absence(error):
                    raise
        return super().get(name)

    def fetch_if_present(self, names: Collection[str]) -> None:
        self.fetch_optional(names)
        self.require(self.known.intersection(names))

    def fetch_optional(self, names: Collection[str]) -> None:
        asked = [name for name in names if self._may_exist(name) and not self.has(name)]
        found = [name for name, there in zip(asked, _in_parallel(self._exists, asked), strict=True) if there]
        self.known.update(found, filter(self.has, names))
        self._save_record()
        self.require(found)

    def start_of(self, name: str, is_enough: Callable[[Path], bool]) -> Path:
        with contextlib.suppress(MissingFile):
            return super().start_of(name, is_enough)
        if not (self._may_exist(name) and self._exists(name)):
            raise MissingFile(name)
        (path := self._starts / name).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft, limit = Path(scratch, path.name), _FIRST_READ_BYTES
            while True:
                size = draft.write_bytes(read(self.name, name, self.commit, limit, _FIRST_WAIT_S)[0])
                if is_enough(draft) or size < limit:
                    return draft.replace(path)
                limit *= 4


def _in_parallel(ask: Callable[[str], bool], names: Iterable[str]) -> list[bool]:
    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(ask, names))


def _write(path: Path, content: bytes) -> None:
    """A cache may be read-only."""
    with contextlib.suppress(OSError):
        write_atomically(path, content)


def _commit_of(name: str, file: str, revision: str, timeout_s: float, retry: bool) -> str | None:
    """None if there is no such file."""
    waits = list(_RETRY_WAITS_S if retry else ())
    while True:
        try:
            commit = hf.get_hf_file_metadata(
                hf.hf_hub_url(name, file, revision=revision), timeout=timeout_s
            ).commit_hash
        except FAILURES as error:
            if is_absence(error):
                return None
            if not waits or is_refusal(error) or isinstance(error, httpx2.TimeoutException):
                raise
            time.sleep(waits.pop(0))
        else:
            if not _COMMIT.fullmatch(commit or ""):
                raise errors.FileMetadataError
            return commit


def _resolve(
    name: str, revision: str, main_files: Sequence[str], timeout_s: float, retry: bool
) -> tuple[str, set[str]]:
    """The revision's commit, and its files if the hub lists them. If not, one of `main_files` shows the commit."""
    try:
        info = hf.model_info(name, revision=revision, timeout=timeout_s)
        if info.sha and _COMMIT.fullmatch(info.sha):
            return info.sha, {file.rfilename for file in info.siblings or ()}
    except (errors.GatedRepoError, httpx2.TimeoutException):
        raise
    except (*FAILURES, ValueError, KeyError, TypeError) as error:
        if not main_files and isinstance(error, FAILURES) and not is_refusal(error):
            raise
        _log.debug("The hub does not describe %s: %r", name, error)
    for file in main_files:
        if commit := _commit_of(name, file, revision, timeout_s, retry):
            return commit, set()
    raise MissingFile(main_files[0] if main_files else LISTING)


def fetch(
    name: str,
    revision: str | None,
    cache: Path | None,
    gather: Callable[[Snapshot], _Gathered],
    main_files: Sequence[str] = _MAIN_FILES,
) -> _Gathered:
    """What `gather` makes of a snapshot that has what it asks for: the hub's, or else a whole one from the cache."""
    if not is_name(name):
        raise StartupError(f"{name!r} is neither a folder nor a Hugging Face name such as owner/model.")
    repository = _Repository(name, Path(cache or constants.HF_HUB_CACHE).expanduser().resolve())
    revision = revision or constants.DEFAULT_REVISION
    pinned, ref = _COMMIT.fullmatch(revision), repository.folder / "refs" / revision

    cached, lack = None, "the cache has no copy"
    try:
        gathered = gather(snapshot := Snapshot(repository, revision if pinned else ref.read_text().strip()))
        cached = snapshot
    except MissingFile as missing:
        lack = f"the cached copy lacks {missing}"
    except (OSError, StartupError) as error:  # a newer commit may have mended a file
        if isinstance(error, StartupError) and hf.is_offline_mode():
            raise
        _log.debug("No usable copy of %s is cached: %r", name, error)
    if cached and (hf.is_offline_mode() or (pinned and cached.known)):
        return gathered
    if hf.is_offline_mode():
        raise StartupError(f"Cannot fetch {name}: HF_HUB_OFFLINE keeps Tercet from the hub, and {lack}.")

    try:
        wait_s = _WAIT_WITH_A_COPY_S if cached else _FIRST_WAIT_S
        commit, listing = _resolve(name, revision, main_files, wait_s, not cached)
        downloaded = gather(_RemoteSnapshot(repository, commit, listing, has_fallback=bool(cached)))
    except (*FAILURES, MissingFile) as error:
        cause, advice = _explain(error, repository)
        if not cached:
            also = "" if isinstance(error, MissingFile) or is_refusal(error) else f", and {lack}"
            raise StartupError(f"Cannot fetch {name}: {cause}{also}; {advice}.") from None
        _log.warning("Using the cached commit %s of %s, as %s", cached.commit[:8], name, cause)
        return gathered
    if not pinned:  # only now, so that a download that fails leaves the last whole copy in use
        _write(ref, commit.encode())
    return downloaded


def _explain(error: Exception, repository: _Repository) -> tuple[str, str]:
    """The cause, and what to do."""
    if isinstance(error, MissingFile):
        advice = _ONLY_SAFETENSORS if str(error).endswith("model.safetensors") else _CHECK_THE_NAME
        if str(error) == LISTING:
            advice += f", or name the file, as in {repository.name}/FILE.gguf"
        return f"the hub does not give its {error}", advice
    if isinstance(error, errors.GatedRepoError):
        return f"{repository.name} is gated", "accept its terms on Hugging Face and set HF_TOKEN"
    if isinstance(error, OSError) and error.errno:
        return f"{repository.cache} cannot be written ({error.strerror})", "mend that, or set --download-dir"
    advice = _CHECK_THE_NAME if is_refusal(error) else "try later, or check the network"
    return f"the hub {describe_failure(error)}", advice
