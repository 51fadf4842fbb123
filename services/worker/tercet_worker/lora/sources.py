"""Reads an adapter's files, within their limits of size."""

import re
from pathlib import Path

from tercet.model.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tercet.runtime.errors import NotFound, Unavailable, quoted
from tercet_worker.lora.errors import BadAdapter, not_adaptable
from tercet_worker.lora.peft_format import MAX_CONFIG_BYTES, Files

_HUB_TIMEOUT_S, _RETRY_AFTER_S = 20, 10
_HEAD_BYTES = 1 << 20
_EXPERTS = re.compile(rb'"(?:base_model\.model\.)?([\w.]{1,200}\.experts(?:\.\d+\.\w+)?)\.(?:base_layer\.)?lora_')


def from_folder(folder: Path, max_bytes: int) -> Files:
    def content(name: str, limit: int) -> bytes:
        try:
            with (folder / name).open("rb") as file:
                _check_size(name, file.read(_HEAD_BYTES), file.seek(0, 2), limit)
                file.seek(0)
                return file.read(limit)
        except OSError as error:
            raise BadAdapter(f"{name} cannot be read ({error.strerror})") from None

    return Files(content(ADAPTER_CONFIG, MAX_CONFIG_BYTES), content(ADAPTER_WEIGHTS, max_bytes))


def from_request(path: str, root: Path, max_bytes: int) -> Files:
    """A folder under `root`, or else a name on the hub. What lies outside `root` looks the same as what is absent."""
    missing = NotFound(f"There is no adapter at {quoted(path)}, under --lora-dir or on the hub.")
    try:
        files = [(root / path / name).resolve() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
        if all(file.is_relative_to(root.resolve()) and file.is_file() for file in files):
            return from_folder(root / path, max_bytes)
    except (OSError, ValueError, RuntimeError):  # too long a name, a NUL, or a loop of links
        raise missing from None
    if path.count("/") != 1 or path.startswith(("/", ".")):
        raise missing

    from tercet.model.hub import client, snapshot  # the client takes a while to import

    if not snapshot.is_name(path):
        raise missing
    try:
        config, commit = client.read(path, ADAPTER_CONFIG, None, MAX_CONFIG_BYTES + 1, _HUB_TIMEOUT_S)
        _check_size(ADAPTER_CONFIG, config, len(config), MAX_CONFIG_BYTES)
        weights, _ = client.read(path, ADAPTER_WEIGHTS, commit, max_bytes + 1, _HUB_TIMEOUT_S)
        _check_size(ADAPTER_WEIGHTS, weights, len(weights), max_bytes)
    except client.FAILURES as error:
        if client.is_refusal(error):
            raise missing from None
        wait_s = client.retry_after_s(error) or _RETRY_AFTER_S
        raise Unavailable(
            f"Cannot fetch {quoted(path)}: the hub {client.describe_failure(error)}.", retry_after_s=wait_s
        ) from None
    return Files(config, weights)


def _check_size(name: str, head: bytes, size: int, limit: int) -> None:
    """A safetensors file starts with its names, which show if it is large because it adapts every expert."""
    if size > limit:
        if experts := _EXPERTS.search(head[:_HEAD_BYTES]):
            raise not_adaptable(experts[1].decode())
        raise BadAdapter(f"{name} has over {limit} bytes, more than --max-lora-rank could need")
