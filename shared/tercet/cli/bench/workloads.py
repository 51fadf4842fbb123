"""What a round asks of a server."""

import random
from dataclasses import dataclass
from typing import Literal, NamedTuple

_IDS = range(1000, 30000)  # in every common vocabulary, and clear of the special tokens at either end
_WORDS = """
    air arm art back bad bank bed big black blue board boat body book box boy bridge car card case cat chair child
    city class clean close cloud cold court cup dark day deep dog door dream dry earth east end eye face farm fast field
    fire fish floor food foot friend game girl glass gold good green ground hair hand hard head heart high hill home
    horse hot hour house ice iron key king lake land large late left letter light line long low map market milk money
    month moon music name new night north old open page paper park plant rain red rich river road rock room round salt
    school sea ship short sky slow small snow soft song sound south star stone street sun table town train tree wall
    warm water week west white wide wind window wood word year young
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int
    concurrency: int | None
    shared_tokens: int  # at the start of every prompt in a round
    prompt_tokens: int  # each prompt's own
    output_tokens: int
    rate: float | None = None  # requests a second; without one, each starts as soon as `concurrency` allows

    @property
    def counts(self) -> Literal["output", "prompt"]:
        """Which tokens its throughput counts: the output, unless that is only the token that ends a prefill."""
        return "output" if self.output_tokens > 1 else "prompt"


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", 2, 1, 0, 32, 128),
        Workload("batch", 16, 16, 0, 128, 128),
        Workload("prefill", 3, 1, 0, 1024, 1),
        Workload("prefix", 16, 8, 1024, 32, 32),
    )
}
WARM_UP = Workload("warm-up", 2, 2, 0, 16, 8)


class SampleRequest(NamedTuple):
    """One request."""

    prompt: list[int] | str
    prompt_tokens: int  # for words, the least that any tokenizer makes of them
    output_tokens: int
    seed: int
    due_s: float | None  # from the start of the round


def sample_requests(workload: Workload, rng: random.Random, *, words: bool) -> list[SampleRequest]:
    """Random prompts, so that a cache helps only within the round, and only with what the prompts share."""
    pool = range(len(_WORDS)) if words else _IDS
    shared, samples, due_s = rng.choices(pool, k=workload.shared_tokens), [], 0.0
    for _ in range(workload.requests):
        picks = shared + rng.choices(pool, k=workload.prompt_tokens)
        prompt = " ".join(_WORDS[pick] for pick in picks) if words else picks
        seed, due = rng.randrange(2**31), due_s if workload.rate else None
        samples.append(SampleRequest(prompt, len(picks), workload.output_tokens, seed, due))
        due_s += rng.expovariate(workload.rate) if workload.rate else 0
    return samples
