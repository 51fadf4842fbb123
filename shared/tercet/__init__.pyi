# For editors and type checkers, which cannot follow `__getattr__`.
from tercet.offline.api import *  # noqa: F403

__version__: str
