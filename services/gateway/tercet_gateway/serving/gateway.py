"""What all of a gateway's requests share."""

import os
import random

from tercet.runtime.lifecycle import SUPERVISOR_PORT, first_of
from tercet.runtime.settings import GatewaySettings
from tercet_gateway.admission.controller import AdmissionController
from tercet_gateway.catalog.affinity import Affinity
from tercet_gateway.catalog.catalog import Catalog
from tercet_gateway.fleet.fleet import Fleet
from tercet_gateway.fleet.fleet_file import FleetFile
from tercet_gateway.fleet.supervisor_link import SupervisorLink
from tercet_gateway.serving import version_census
from tercet_gateway.storage.jobs import Jobs
from tercet_gateway.storage.memory import MemoryStore
from tercet_gateway.storage.redis import RedisRecords
from tercet_gateway.telemetry.metrics import Metrics


class Gateway:
    def __init__(self, settings: GatewaySettings) -> None:
        self.settings, self.fleet, self.admission = settings, Fleet(settings), AdmissionController(settings)
        self.affinity, self.seeds = Affinity(settings), random.Random(settings.seed)
        self.catalogs: dict[object, Catalog] = {}  # by the pipelines that are running
        self.fleet_file = FleetFile(settings.fleet_file, self.fleet) if settings.fleet_file else None
        port, token = os.environ.get(SUPERVISOR_PORT), settings.grpc_token or ""
        self.supervisor = SupervisorLink(int(port), token, self.fleet, self._models_in_use) if port else None
        self.store = (RedisRecords if settings.redis_url else MemoryStore)(settings)
        self.jobs = Jobs(self.store)
        self.metrics = Metrics(self.fleet, self.admission, self.jobs, self.fleet_file)
        self.in_progress = 0
        self.payload_bytes = 0  # of the media items and embeddings that admitted requests hold
        self.upload_bytes = 0
        self.draining = False

    async def run(self) -> None:
        has_peers = self.fleet_file and self.settings.redis_url
        await first_of(
            *([version_census.follow(self.fleet, self.admission.limiter)] if has_peers else []),
            self.fleet.run(),
            *(source.follow() for source in (self.fleet_file, self.supervisor) if source),
            self.affinity.run(),
            self.admission.run(),
            self.jobs.run(lambda: bool(self.settings.store_ttl) and self.healthy()),
        )

    @property
    def is_open(self) -> bool:
        return not (self.draining or self.admission.limiter.closed)

    def healthy(self, model: str | None = None) -> bool:
        """Whether that name, or else any, can be served."""
        return self.is_open and self.fleet.healthy(model and Catalog(self.fleet).leading_version(model))

    def _models_in_use(self) -> set[str]:
        return {name for catalog in self.catalogs.values() for name in catalog.in_use}
