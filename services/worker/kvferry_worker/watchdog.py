"""Notices work that cannot be interrupted and has taken far too long."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Watchdog:
    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self._started: dict[object, float] = {}

    @property
    def stuck(self) -> bool:
        now = time.monotonic()
        return any(now - started > self._limit_s for started in list(self._started.values()))

    @contextmanager
    def watching(self) -> Iterator[None]:
        key = object()
        self._started[key] = time.monotonic()
        try:
            yield
        finally:
            del self._started[key]
