"""Which files of a repository on the hub are needed, found as transformers finds them: each one names the next."""

import json
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from tercet.model import checkpoint
from tercet.model.gguf import file_names
from tercet.model.hub.snapshot import MissingFile, Snapshot
from tercet.model.pooling.sentence_modules import TRANSFORMER_CONFIGS

_VOCABULARIES = (
    *checkpoint.TOKENIZER_FILES,
    *("spiece.model", "sentencepiece.bpe.model", "spm.model", "tiktoken.model", "bpe.codes"),
    *(f"tokenizer.model.{version}" for version in ("v1", "v2", "v3", "v7", "v7m1")),
)
_SOURCE_VOCABULARIES = set(_VOCABULARIES) - {"tokenizer.json", "added_tokens.json", "tekken.json"}
"""What a tokenizer.json was made from. Other programs may leave them out of the cache where there is one."""
_TEMPLATES = "additional_chat_templates"
_USUAL_FILES = (
    *("config.json", "generation_config.json", checkpoint.ADAPTER_CONFIG),
    *("tokenizer_config.json", "special_tokens_map.json", *_VOCABULARIES),
    *("chat_template.jinja", "chat_template.json", f"{_TEMPLATES}/tool_use.jinja", f"{_TEMPLATES}/rag.jinja"),
    *("preprocessor_config.json", "processor_config.json"),
    *("modules.json", "config_sentence_transformers.json"),
    *TRANSFORMER_CONFIGS,
)
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.model.v*", "*.tiktoken")
_NAMED_IN_CODE = re.compile(r"""^\s*from\s+\.(\w+)\s+import|["'](\w[\w.-]*\.(?:json|txt|model|tiktoken))["']""", re.M)


def gather(
    snapshot: Snapshot, *, weights: bool, overrides: Mapping[str, Any], parts: Collection[checkpoint.Part]
) -> Path:
    if "adapter" in parts:
        snapshot.fetch_if_present([checkpoint.ADAPTER_CONFIG])
        snapshot.require([checkpoint.ADAPTER_CONFIG, checkpoint.ADAPTER_WEIGHTS])
        return snapshot.folder
    if "model" in parts:
        file_names.require_choice(snapshot.name, snapshot.known)
    snapshot.fetch_optional(_SOURCE_VOCABULARIES)  # first, so that a download that is cut short among them is not whole
    templates = (name for name in snapshot.known if fnmatch(name, f"{_TEMPLATES}/*.jinja"))
    snapshot.fetch_if_present({*_USUAL_FILES, *templates} - _SOURCE_VOCABULARIES)
    if not snapshot.has("tokenizer.json"):
        snapshot.fetch_if_present(_SOURCE_VOCABULARIES)
    # Subfolders hold the same model again, for other engines.
    top_level = (name for name in snapshot.known if "/" not in name)
    snapshot.fetch_optional([name for name in top_level if any(fnmatch(name, kind) for kind in _SMALL_FILES)])
    config = checkpoint.read_optional_json(snapshot.folder / "config.json")
    if "quant_method" not in str(config.get("quantization_config")):  # other programs' caches may lack needless ones
        snapshot.fetch_if_present(checkpoint.QUANTIZATION_FILES)
    tokenizer = checkpoint.read_optional_json(snapshot.folder / "tokenizer_config.json")
    _gather_code(snapshot, [*_modules_of(config), *_modules_of(tokenizer)])
    if "model" in parts:
        if checkpoint.implies_an_adapter(snapshot.folder, overrides):
            return snapshot.folder  # for `read_config` to refuse, before any weights are downloaded
        snapshot.require(["config.json"])
        if weights:
            _gather_weights(snapshot, config | dict(overrides))
        if snapshot.has("modules.json"):
            _gather_sentence_modules(snapshot, weights)
    if "tokenizer" in parts and not (tokenizer or any(map(snapshot.has, _VOCABULARIES))):
        raise MissingFile("tokenizer.json")
    return snapshot.folder


def _gather_weights(snapshot: Snapshot, config: Mapping[str, Any]) -> None:
    candidates = checkpoint.weight_candidates(config)
    if not any(map(snapshot.get, candidates)):
        raise MissingFile(candidates[0])
    paths = checkpoint.weight_files(snapshot.folder, config)
    snapshot.require(path.relative_to(snapshot.folder).as_posix() for path in paths)


def _gather_sentence_modules(snapshot: Snapshot, weights: bool) -> None:
    """What is wrong with the list is reported by `sentence_modules`."""
    with checkpoint.locate_errors(path := snapshot.folder / "modules.json"):
        listed = json.loads(path.read_bytes())
    for module in listed if isinstance(listed, list) else ():
        match module:
            case {"type": str(kind), "path": str(folder)} if folder and checkpoint.stays_inside(folder):
                config, tensors = (str(PurePosixPath(folder, name)) for name in ("config.json", "model.safetensors"))
                snapshot.fetch_if_present([config])
                if kind.endswith((".Pooling", ".Dense", ".LogitScore")):
                    snapshot.require([config])
                if weights and kind.endswith(".Dense"):
                    snapshot.require([tensors])


def _modules_of(config: Mapping[str, Any]) -> list[str]:
    """The files of `auto_map`, which names each class as `module.Class`. Those of other repositories are left out."""
    classes = re.findall(r'"(\w+)\.\w+"', json.dumps(config.get("auto_map")))
    return [f"{module}.py" for module in classes]


def _gather_code(snapshot: Snapshot, names: list[str]) -> None:
    """A model's own code, what that imports, and the vocabularies that it names. None of it is run here."""
    seen: set[str] = set()
    while new := set(names) - seen:
        seen |= new
        snapshot.fetch_optional(new)
        paths = [snapshot.folder / name for name in new if name.endswith(".py")]
        sources = [path.read_text("latin-1") for path in paths if path.is_file()]
        names = [file or f"{module}.py" for source in sources for module, file in _NAMED_IN_CODE.findall(source)]
