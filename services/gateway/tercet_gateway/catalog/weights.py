"""Which of a name's versions a new conversation goes to."""

import hashlib
import math

from tercet_gateway.fleet.spec import Weights


def heaviest_first(weights: Weights) -> list[str]:
    return sorted(weights, key=lambda version: -weights[version])


def draw(weights: Weights, opening: bytes) -> str:
    """By weighted rendezvous hashing. So every gateway gives one opening the same version, a request that is sent
    again gets the same answer, and raising a weight moves openings only towards that version."""

    def score(version: str) -> float:
        bits = int.from_bytes(hashlib.blake2b(opening + version.encode(), digest_size=6).digest())
        return weights[version] / -math.log((bits + 0.5) / (1 << 48))

    return max(weights, key=score)
