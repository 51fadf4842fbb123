"""Start-time fair queueing: tenants that all have work waiting are served in proportion to their weights."""

_OVERHEAD_TOKENS, _USUAL_REPLY_TOKENS = 16, 256


def cost(prompt_tokens: int, max_tokens: int, choices: int, weight: float) -> float:
    return (prompt_tokens + choices * (_OVERHEAD_TOKENS + min(max_tokens, _USUAL_REPLY_TOKENS))) / weight


class FairClock:
    """Work is served in order of its turn. A tenant that has been idle is next, but has saved nothing up."""

    def __init__(self) -> None:
        self._now = 0.0
        self._ends: dict[str, float] = {}

    def next_turn(self, tenant: str) -> float:
        return max(self._now, self._ends.get(tenant, 0.0))

    def take_turn(self, tenant: str, cost: float) -> float:
        turn = self.next_turn(tenant)
        self._ends[tenant] = turn + cost
        return turn

    def serve(self, turn: float) -> None:
        self._now = max(self._now, turn)
