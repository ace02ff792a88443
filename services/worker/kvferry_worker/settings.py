"""What a user can choose about a worker, beyond its engine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WorkerSettings:
    transport: str = "auto"
    kv_port: int = 0
    advertise_host: str | None = None
    lease_s: float = 30.0
    max_queued: int = 256
    failure_timeout_s: float = 4.0
    watchdog_s: float = 120.0
