"""Copies files from the Hugging Face hub, or a mirror of it, into the hub's usual cache."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants

from tercet.model.hub.snapshot import COMMIT, MAIN_FILES, MissingFile, Repository, Snapshot, is_name, write
from tercet.runtime.errors import StartupError

_log = logging.getLogger(__name__)
_Gathered = TypeVar("_Gathered")


def fetch(
    name: str,
    revision: str | None,
    cache: Path | None,
    gather: Callable[[Snapshot], _Gathered],
    main_files: Sequence[str] = MAIN_FILES,
) -> _Gathered:
    """What `gather` makes of a snapshot that has what it asks for: the hub's, or else a whole one from the cache."""
    if not is_name(name):
        raise StartupError(f"{name!r} is neither a folder nor a Hugging Face name such as owner/model.")
    repository = Repository(name, Path(cache or constants.HF_HUB_CACHE).expanduser().resolve())
    revision = revision or constants.DEFAULT_REVISION
    pinned, ref = COMMIT.fullmatch(revision), repository.folder / "refs" / revision

    cached, lack = None, "the cache has no copy"
    try:
        gathered = gather(snapshot := Snapshot(repository, revision if pinned else ref.read_text().strip()))
        cached = snapshot
    except MissingFile as missing:
        lack = f"the cached copy lacks {missing}"
    except (OSError, StartupError) as error:  # a newer commit may have mended a file
        if isinstance(error, StartupError) and constants.is_offline_mode():
            raise
        _log.debug("No usable copy of %s is cached: %r", name, error)
    if cached and (constants.is_offline_mode() or (pinned and cached.known)):
        return gathered
    if constants.is_offline_mode():
        raise StartupError(f"Cannot fetch {name}: HF_HUB_OFFLINE keeps Tercet from the hub, and {lack}.")

    from tercet.model.hub import client, remote

    try:
        snapshot = remote.open_snapshot(repository, revision, main_files, has_fallback=bool(cached))
        downloaded = gather(snapshot)
    except (*client.FAILURES, MissingFile) as error:
        cause, advice = remote.explain(error, repository)
        if not cached:
            also = "" if isinstance(error, MissingFile) or client.is_refusal(error) else f", and {lack}"
            raise StartupError(f"Cannot fetch {name}: {cause}{also}; {advice}.") from None
        _log.warning("Using the cached commit %s of %s, as %s", cached.commit[:8], name, cause)
        return gathered
    if not pinned:  # only now, so that a download that fails leaves the last whole copy in use
        write(ref, snapshot.commit.encode())
    return downloaded
