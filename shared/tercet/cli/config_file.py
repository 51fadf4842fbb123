"""Reads the file of `--config`, which maps flags to values as vLLM's does. No message quotes what may be a secret."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import yaml

from tercet.cli import dotted_keys, vllm_flags
from tercet.runtime import yaml_files
from tercet.runtime.argument_types import suggestion
from tercet.runtime.errors import StartupError

MAX_BYTES = 1 << 20
MAX_VALUE_BYTES = 120_000
"""A setting reaches the services of `tercet serve` as a variable, and Linux allows one 128 KiB."""
_TAG = "tag:yaml.org,2002:"


class ConfigFile(NamedTuple):
    values: dict[str, Any]  # by flag, as the command line would give them
    objects: dict[str, dict[str, Any]]  # of the flags that it gives by dotted keys
    places: dict[str, str]  # where each flag is, for messages


class _Loader(yaml.SafeLoader):
    """For what is inside a JSON flag: `1e6` is a number, and a date is text."""


_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789"))
_Loader.add_constructor(f"{_TAG}timestamp", lambda loader, node: node.value)


def read(path: str, arities: Mapping[str, vllm_flags.Arity], skipped_lines: Collection[int] = ()) -> ConfigFile:
    """`arities` has the flags that the file may set."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise StartupError(f"Cannot read --config {path} ({error.strerror}).") from None
    try:
        entries = _entries(content)
    except ValueError as error:
        raise StartupError(f"{path}: {error}.") from None
    config = ConfigFile({}, {}, {})
    for key, node in entries:
        if (line := key.start_mark.line + 1) in skipped_lines:
            continue
        place = f"{path}, line {line}"
        try:
            config.places[_add(config, key.value, node, arities)] = place
        except ValueError as error:
            raise StartupError(f"{place}: {error}.") from None
    return config


def _entries(content: bytes) -> list[tuple[yaml.ScalarNode, yaml.Node]]:
    if len(content) > MAX_BYTES:
        raise ValueError(f"the file is larger than {MAX_BYTES >> 20} MiB")
    with yaml_files.described(content):
        root = yaml.compose(content, _Loader)
    if root is None or not root.value:
        raise ValueError("the file is empty; give it a line such as `port: 8000`, or drop --config")
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("each line must be a flag, a colon, a space and a value, such as `port: 8000`")
    for node in _walk(root):
        _check_node(node)
    entries: list[tuple[yaml.ScalarNode, yaml.Node]] = root.value
    return entries


def _walk(root: yaml.Node) -> Iterator[yaml.Node]:
    """Each node once, however many aliases it has."""
    seen, pending = {root}, [root]
    while pending:
        yield (node := pending.pop())
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [value for _, value in node.value]
        pending += [child for child in dict.fromkeys(children) if child not in seen]
        seen.update(children)


def _check_node(node: yaml.Node) -> None:
    """PyYAML would keep the last of a doubled key, and say nothing."""
    if not node.tag.startswith(_TAG):
        raise ValueError(f"line {node.start_mark.line + 1} has a tag; if the `!` is part of the value, quote it")
    if isinstance(node, yaml.ScalarNode) and "\0" in node.value:
        raise ValueError(f"line {node.start_mark.line + 1} has a NUL character")
    lines: dict[str, int] = {}
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"line {line} has a key that is not text; quote a value that starts with a brace")
        if key.value != key.value.strip():
            raise ValueError(f"line {line} has a key that starts or ends with a space, such as a no-break space")
        if key.value in lines:
            raise ValueError(f"{_shown(key.value)} is on line {lines[key.value]} and on line {line}; keep one")
        lines[key.value] = line


def _add(config: ConfigFile, key: str, node: yaml.Node, arities: Mapping[str, vllm_flags.Arity]) -> str:
    """Returns the flag's name."""
    flag, _, keys = key.removeprefix("--").partition(".")
    name = flag.replace("-", "_")
    if negated := name.startswith("no_") and arities.get(name[3:]) == "switch":
        name = name[3:]
    if (name := vllm_flags.ALIASES.get(name, name)) == "config":
        raise ValueError("a file cannot name another with `config`")
    if name not in arities:
        known = (name.replace("_", "-") for name in arities)
        raise ValueError(f"{_shown(flag)} is not a flag" + suggestion(flag.replace("_", "-"), known))
    if name in config.values or (name in config.objects and not keys):
        raise ValueError(f"{flag} is also set at {config.places[name]}; keep one")
    if keys:
        value = node.value if isinstance(node, yaml.ScalarNode) and keys.endswith("+") else _as_json(node)
        config.objects[name] = dotted_keys.merged(config.objects.get(name), dotted_keys.nested(keys, value))
    elif arities[name] == "switch":
        config.values[name] = _switch(flag, node, negated=negated)
    elif arities[name] == "list":
        words = node.value if isinstance(node, yaml.SequenceNode) else [node]
        config.values[name] = [_word(word) for word in words] or [""]
    elif isinstance(node, yaml.SequenceNode) and name not in vllm_flags.ARITIES:
        raise ValueError(f"{flag} takes one value, not a list")
    else:
        config.values[name] = _word(node) if isinstance(node, yaml.ScalarNode) else _as_json(node)
    return name


def _switch(flag: str, node: yaml.Node, *, negated: bool) -> bool | str:
    if not (word := _word(node).lower()):
        raise ValueError(f"{flag} needs true or false after it")
    if (value := (yaml.SafeLoader.bool_values | {"1": True, "0": False}).get(word)) is None:
        raise ValueError(f"{flag} must be true or false")
    return (False if value else "") if negated else value


def _word(node: yaml.Node) -> str:
    """As it is written, so that the revision `0123` and the name `1.10` stay so. Null is empty, for the default."""
    if not isinstance(node, yaml.ScalarNode):
        return json.dumps(_as_json(node))
    word: str = "" if node.tag == f"{_TAG}null" else node.value
    _check_size(len(word.encode(errors="replace")))
    return os.path.expanduser(word) if word.startswith("~/") else word


def _as_json(node: yaml.Node) -> Any:
    """It is measured as it is written out, since aliases can make a short file stand for a vast value."""
    pieces, length = [], 0
    try:
        for piece in json.JSONEncoder().iterencode(_Loader("").construct_document(node)):
            pieces.append(piece)
            if (length := length + len(piece)) > MAX_VALUE_BYTES:
                break
    except (yaml.YAMLError, TypeError, ValueError, KeyError, RecursionError):
        raise ValueError("its value must be what JSON can hold") from None
    _check_size(length)
    return json.loads("".join(pieces))


def _check_size(length: int) -> None:
    if length > MAX_VALUE_BYTES:
        raise ValueError(f"its value is larger than {MAX_VALUE_BYTES:,} bytes")


def _shown(key: str) -> str:
    """A slip can leave a secret in a key's place, so only what looks like a flag is quoted."""
    return key if re.fullmatch(r"[A-Za-z][a-z]{0,15}([-_. ][a-z]{1,15})*", key) else "a key"
