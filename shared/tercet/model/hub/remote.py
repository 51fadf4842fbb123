"""Asks the hub for a revision's commit, and downloads what the cache lacks of it."""

import contextlib
import json
import logging
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from urllib.parse import quote

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from tercet.model.gguf.file_names import is_gguf
from tercet.model.hub.client import FAILURES, describe_failure, is_absence, is_refusal, read
from tercet.model.hub.snapshot import COMMIT, LISTING, MAIN_FILES, MissingFile, Repository, Snapshot, in_parallel, write

_log = logging.getLogger(__name__)
# HF_HUB_ETAG_TIMEOUT may be very long, for a mirror's large files. It does not apply to these waits.
_WAIT_WITH_A_COPY_S, _FIRST_WAIT_S = 5, 30
_RETRY_WAITS_S = (1, 3)
_CHECK_THE_NAME = "check the name, --revision and HF_TOKEN"
_ONLY_SAFETENSORS = "give a checkpoint in that format or in GGUF, as .bin weights are not supported"
_FIRST_READ_BYTES = 4 << 20


def open_snapshot(repository: Repository, revision: str, main_files: Sequence[str], *, has_fallback: bool) -> Snapshot:
    """With a whole copy in the cache to fall back on, the hub gets less time."""
    wait_s = _WAIT_WITH_A_COPY_S if has_fallback else _FIRST_WAIT_S
    commit, listing = _resolve(repository.name, revision, main_files, wait_s, not has_fallback)
    return _RemoteSnapshot(repository, commit, listing, has_fallback=has_fallback)


class _RemoteSnapshot(Snapshot):
    """A snapshot that asks the hub for what it lacks."""

    can_download = True

    def __init__(self, repository: Repository, commit: str, listing: set[str], *, has_fallback: bool) -> None:
        super().__init__(repository, commit)
        self._has_fallback = has_fallback
        self._listed = not listing.isdisjoint(MAIN_FILES) or any(map(is_gguf, listing))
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
        write(self._record, json.dumps({"version": 1, "files": sorted(self.known)}).encode())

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
        found = [name for name, there in zip(asked, in_parallel(self._exists, asked), strict=True) if there]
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
            if not COMMIT.fullmatch(commit or ""):
                raise errors.FileMetadataError
            return commit


def _resolve(
    name: str, revision: str, main_files: Sequence[str], timeout_s: float, retry: bool
) -> tuple[str, set[str]]:
    """The revision's commit, and its files if the hub lists them. If not, one of `main_files` shows the commit."""
    try:
        # As `hf.model_info` does, whose module takes longer to import than the hub to answer.
        url = f"{constants.ENDPOINT}/api/models/{name}/revision/{quote(revision, safe='')}"
        hf_raise_for_status(response := hf.get_session().get(url, headers=build_hf_headers(), timeout=timeout_s))
        if COMMIT.fullmatch((info := response.json())["sha"]):
            return info["sha"], {file["rfilename"] for file in info.get("siblings") or ()}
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


def explain(error: Exception, repository: Repository) -> tuple[str, str]:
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
