"""Tercet's Python API, what its services share, and the `tercet` command.

Tercet's public surface is its HTTP routes, its command line, the names in `__all__`, the protos in `tercet.v1` and
`tercet.plugins`. Every other module, in this package and in the services' packages, is private and may change in any
release.
"""

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EmbedsPrompt",
    "EngineArgs",
    "FlexibleArgumentParser",
    "LoRARequest",
    "Logprob",
    "PoolerConfig",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
    "load_chat_template",
    "print_embeddings",
]


def __getattr__(name: str) -> object:
    """The API is imported at its first use, since every service imports this package."""
    if name not in __all__:
        raise AttributeError(f"module 'tercet' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module("tercet.offline.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
