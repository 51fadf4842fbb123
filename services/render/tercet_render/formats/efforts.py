"""Reasoning efforts. Agents send one to every model, and models take different ones."""

from collections.abc import Callable

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")


def nearest_effort(effort: str, is_taken: Callable[[str], bool]) -> str | None:
    """Of two that are as near, the higher. No level stands for `none`, or for a name that is not a level."""
    if effort not in _LEVELS:
        return effort if is_taken(effort) else None
    wanted = _LEVELS.index(effort)
    by_distance = sorted(_LEVELS, key=lambda level: abs(_LEVELS.index(level) - wanted - 0.25))
    return next(filter(is_taken, by_distance), None)
