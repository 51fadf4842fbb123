"""Counts in Redis the gateways that have each version.

A fleet file reaches gateways at different times. A conversation that began on a new version at one of them would be
moved, or refused, by another that does not have it yet.
"""

import asyncio
import logging
import time

from tercet_gateway.admission.limiter import Limiter
from tercet_gateway.admission.meters import Allocation
from tercet_gateway.fleet.fleet import Fleet

_log = logging.getLogger(__name__)
_POLL_S = 0.25
_PATIENCE_S = 180
"""After this a version counts as known all the same, since another fleet's gateways may share the Redis."""


async def follow(fleet: Fleet, limiter: Limiter) -> None:
    counted, missed_since = dict[str, Allocation](), dict[str, float]()
    while True:
        listed, now = {version for weights in fleet.spec.weights.values() for version in weights}, time.monotonic()
        for version in filter(fleet.healthy, listed - counted.keys()):
            counted[version] = limiter.take(limiter.meter("gateways", version), 1)
        for version in counted.keys() - listed:
            limiter.change(counted.pop(version), 0)
        missed = [one for one, own in counted.items() if limiter.shared and own.meter.total < limiter.gateways]
        missed_since = {version: missed_since.get(version, now) for version in missed}
        known = {version for version in counted if version not in missed or now - missed_since[version] > _PATIENCE_S}
        for version in known.difference(fleet.weights.known_everywhere or ()):
            _log.info("%s is ready at %d of %d gateways", version, counted[version].meter.total, limiter.gateways)
        fleet.weights.known_everywhere = known
        await asyncio.sleep(_POLL_S)
