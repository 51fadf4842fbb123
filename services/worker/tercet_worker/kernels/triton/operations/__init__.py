"""This back end's subclass of each kind of `Operations`, with its kernels."""

from tercet_worker.kernels.base import Operations

OVERRIDES: dict[type[Operations], type[Operations]] = {}
