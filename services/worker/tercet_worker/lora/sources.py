"""Reads an adapter's files, within their limits of size."""

from pathlib import Path

from tercet.model.adapter_files import CONFIG, WEIGHTS
from tercet.runtime.errors import NotFound, Unavailable, quoted
from tercet_worker.lora.errors import BadAdapter
from tercet_worker.lora.peft_format import MAX_CONFIG_BYTES, Files

_HUB_TIMEOUT_S, _RETRY_AFTER_S = 20, 10


def from_folder(folder: Path, max_bytes: int) -> Files:
    def content(name: str, most: int) -> bytes:
        try:
            with (folder / name).open("rb") as file:
                _check_size(name, file.seek(0, 2), most)
                file.seek(0)
                return file.read(most)
        except OSError as error:
            raise BadAdapter(f"{name} cannot be read ({error.strerror})") from None

    return Files(content(CONFIG, MAX_CONFIG_BYTES), content(WEIGHTS, max_bytes))


def from_client(path: str, root: Path, max_bytes: int) -> Files:
    """A folder under `root`, or else a name on the hub. What lies outside `root` looks the same as what is absent."""
    missing = NotFound(f"There is no adapter at {quoted(path)}, under --lora-dir or on the hub.")
    try:
        files = [(root / path / name).resolve() for name in (CONFIG, WEIGHTS)]
        if all(file.is_relative_to(root.resolve()) and file.is_file() for file in files):
            return from_folder(root / path, max_bytes)
    except (OSError, ValueError, RuntimeError):  # too long a name, a NUL, or a loop of links
        raise missing from None
    if path.count("/") != 1 or path.startswith(("/", ".")):
        raise missing

    from tercet.model import hub  # its client takes a while to import

    if not hub.is_name(path):
        raise missing
    try:
        config, commit = hub.read(path, CONFIG, None, MAX_CONFIG_BYTES + 1, _HUB_TIMEOUT_S)
        _check_size(CONFIG, len(config), MAX_CONFIG_BYTES)
        weights, _ = hub.read(path, WEIGHTS, commit, max_bytes + 1, _HUB_TIMEOUT_S)
        _check_size(WEIGHTS, len(weights), max_bytes)
    except hub.FAILURES as error:
        if hub.is_refusal(error):
            raise missing from None
        wait_s = hub.retry_after_s(error) or _RETRY_AFTER_S
        raise Unavailable(f"Cannot fetch {quoted(path)}: the hub {hub.trouble(error)}.", retry_after_s=wait_s) from None
    return Files(config, weights)


def _check_size(name: str, size: int, most: int) -> None:
    if size > most:
        raise BadAdapter(f"{name} has over {most} bytes, more than --max-lora-rank could need")
