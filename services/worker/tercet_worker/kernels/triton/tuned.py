"""The tiles that `make gpu-tune` found fastest on one kind of card. None may change a result, and start-up checks each.

The file is JSON: `{"version": 1, "tiles": {problem: {field of its tile: value}}}`.
"""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from triton import knobs

VERSION = 1
_log = logging.getLogger(__name__)
_Tile = TypeVar("_Tile", bound=NamedTuple)

Tuned = dict[str, dict[str, Any]]


def path_for(card_name: str, folder: Path | None = None) -> Path:
    """Beside the compiled kernels, unless a folder is given."""
    return Path(folder or knobs.cache.dir, f"tiles-{re.sub(r'[^A-Za-z0-9]+', '-', card_name)}.json")


def load(card_name: str) -> Tuned:
    """The operator's own, or else those that lie in this package."""
    for path in (path_for(card_name), path_for(card_name, Path(__file__).parent)):
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] != VERSION:
                raise ValueError(f"its version is {stored['version']}, not {VERSION}")
            tiles = {problem: dict(fields) for problem, fields in stored["tiles"].items()}
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            _log.warning("The tuned tiles in %s are not used (%s); run make gpu-tune again.", path, error)
            continue
        _log.info("Using the tuned tiles in %s.", path)
        return tiles
    return {}


def save(path: Path, tiles: Tuned) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(f"{json.dumps(problem)}: {json.dumps(fields)}" for problem, fields in sorted(tiles.items()))
    (partial := path.with_suffix(".partial")).write_text(f'{{"version": {VERSION}, "tiles": {{\n{lines}\n}}}}\n')
    partial.replace(path)


def tile_for(tuned: Mapping[str, Mapping[str, Any]], problem: str, usual: _Tile) -> _Tile:
    """A tile with a field that this release does not know is passed over."""
    fields = tuned.get(problem, {})
    return usual._replace(**fields) if set(fields) <= set(usual._fields) else usual
