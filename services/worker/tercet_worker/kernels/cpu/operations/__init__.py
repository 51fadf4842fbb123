"""The back end's subclass of each kind of `Operations`. Every module in this folder is found."""

import importlib
import pkgutil

from tercet_worker.kernels.base import Operations
from tercet_worker.kernels.cpu.operations.base import CpuOperations

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

OVERRIDES: dict[type[Operations], type[Operations]] = {cls.__bases__[-1]: cls for cls in CpuOperations.__subclasses__()}
