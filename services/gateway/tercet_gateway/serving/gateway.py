"""What all of a gateway's requests share."""

from tercet.runtime.lifecycle import first_of
from tercet.runtime.settings import GatewaySettings
from tercet_gateway.admission.controller import AdmissionController
from tercet_gateway.fleet.fleet import Fleet
from tercet_gateway.serving.planning import Planner
from tercet_gateway.storage.jobs import Jobs
from tercet_gateway.storage.memory import MemoryStore
from tercet_gateway.storage.redis import RedisRecords
from tercet_gateway.telemetry.metrics import Metrics


class Gateway:
    def __init__(self, settings: GatewaySettings) -> None:
        self.settings, self.fleet, self.admission = settings, Fleet(settings), AdmissionController(settings)
        self.planner = Planner(self.fleet, settings)
        self.store = (RedisRecords if settings.redis_url else MemoryStore)(settings)
        self.jobs = Jobs(self.store)
        self.metrics = Metrics(self.fleet, self.admission, self.jobs)
        self.in_progress = 0
        self.payload_bytes = 0  # of the media items and embeddings that admitted requests hold
        self.upload_bytes = 0
        self.draining = False

    async def run(self) -> None:
        await first_of(
            self.fleet.run(),
            self.admission.run(),
            self.jobs.run(lambda: bool(self.settings.store_ttl) and self.healthy()),
        )

    def healthy(self, model: str | None = None) -> bool:
        return not (self.draining or self.admission.limiter.closed) and self.fleet.healthy(model)
