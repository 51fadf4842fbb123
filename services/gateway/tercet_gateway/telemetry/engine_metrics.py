"""The running totals behind vLLM's metrics, for one model and engine. They are plain numbers, since some change with
every token, where prometheus_client's own would take a lock."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

_TTFT_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_ITL_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_REQUEST_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
FINISH_REASONS = ("stop", "length", "abort", "error", "repetition")


class Histogram:
    __slots__ = ("_bounds", "_counts", "description", "name", "sum")

    def __init__(self, name: str, description: str, bounds: Sequence[float]) -> None:
        self.name, self.description, self.sum = name, description, 0.0
        self._bounds, self._counts = bounds, [0] * (len(bounds) + 1)

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def buckets(self) -> list[tuple[str, float]]:
        labels = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(labels, accumulate(self._counts), strict=True))


class EngineMetrics:
    def __init__(self, context_len: int) -> None:
        self.prompt_tokens = self.looked_up_tokens = self.cached_tokens = self.generated_tokens = self.preemptions = 0
        self.finished = Counter(dict.fromkeys(FINISH_REASONS, 0))
        sizes = [size for power in range(9) for step in (1, 2, 5) if (size := step * 10**power) <= context_len]
        self.ttft = Histogram("time_to_first_token_seconds", "From arrival to the first token", _TTFT_S)
        self.itl = Histogram("inter_token_latency_seconds", "Each gap between a sequence's tokens", _ITL_S)
        self.tpot = Histogram("request_time_per_output_token_seconds", "A sequence's mean gap", _ITL_S)
        self.e2e = Histogram("e2e_request_latency_seconds", "From arrival to the last token", _REQUEST_S)
        self.queue = Histogram("request_queue_time_seconds", "Waiting, in the gateway and the worker", _REQUEST_S)
        self.prefill = Histogram("request_prefill_time_seconds", "From the first step to the first token", _REQUEST_S)
        self.decode = Histogram("request_decode_time_seconds", "From the first token to the last", _REQUEST_S)
        self.inference = Histogram("request_inference_time_seconds", "Prefill and decode", _REQUEST_S)
        self.prompt_size = Histogram("request_prompt_tokens", "A sequence's prompt tokens", sizes)
        self.reply_size = Histogram("request_generation_tokens", "A sequence's output tokens", sizes)
        self.allowed_size = Histogram("request_params_max_tokens", "A sequence's max_tokens", sizes)
        self.longest_size = Histogram("request_max_num_generation_tokens", "A request's longest output", sizes)

    def histograms(self) -> list[Histogram]:
        return [value for value in vars(self).values() if isinstance(value, Histogram)]
