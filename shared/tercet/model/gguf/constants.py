"""The `gguf` package's constants. Importing the whole package takes a second, and brings pydantic with it."""

from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING

from tercet.runtime.errors import StartupError


def _load_constants() -> ModuleType:
    package = find_spec("gguf")
    spec = package and PathFinder.find_spec("gguf.constants", package.submodule_search_locations)
    if not (spec and spec.loader):
        raise StartupError("Reading a GGUF file needs the gguf package; install it.")
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


if TYPE_CHECKING:
    from gguf import constants
else:
    constants = _load_constants()

TokenType, ValueType = constants.TokenType, constants.GGUFValueType
DEFAULT_ALIGNMENT = constants.GGUF_DEFAULT_ALIGNMENT
TYPE_NAMES = {kind.value: kind.name for kind in constants.GGMLQuantizationType}
BLOCK_SIZES = {kind.name: sizes for kind, sizes in constants.GGML_QUANT_SIZES.items()}
"""By a tensor type's name: the values in a block, and its bytes."""
