"""Start-time fair queueing: tenants that all have work waiting are served in proportion to their weights."""

_OVERHEAD_TOKENS, _USUAL_REPLY_TOKENS = 16, 256

LOWEST_PRIORITY = (1 << 31) - 1
"""That of batches. It counts under any scheduling policy."""


def effective_priority(priority: int, *, by_priority: bool) -> int:
    return priority if by_priority or priority == LOWEST_PRIORITY else 0


def cost(prompt_tokens: int, max_tokens: int, choices: int, weight: float) -> float:
    return (prompt_tokens + choices * (_OVERHEAD_TOKENS + min(max_tokens, _USUAL_REPLY_TOKENS))) / weight


class VirtualClock:
    """Work is served in order of its start tag. A tenant that has been idle is next, but has saved nothing up."""

    def __init__(self) -> None:
        self._now = 0.0
        self._finish_tags: dict[str, float] = {}

    def next_start_tag(self, tenant: str) -> float:
        return max(self._now, self._finish_tags.get(tenant, 0.0))

    def assign_start_tag(self, tenant: str, cost: float) -> float:
        start_tag = self.next_start_tag(tenant)
        self._finish_tags[tenant] = start_tag + cost
        return start_tag

    def advance(self, start_tag: float) -> None:
        self._now = max(self._now, start_tag)
