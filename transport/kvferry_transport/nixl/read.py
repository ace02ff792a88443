"""A read's outcome, which depends on whether any of it is still in flight."""

import threading
import time
from concurrent.futures import Future

from kvferry_transport.base import Span, TransportError, UnquietError, running_future


class Read:
    """One thread posts its transfers, and any may fail it."""

    def __init__(self, endpoint: bytes, spans: list[Span], timeout_s: float) -> None:
        self.endpoint = endpoint
        self.spans = spans
        self.timeout_s = timeout_s
        self.started_at = time.monotonic()
        self.future = running_future()
        self.unlanded = 0
        """How many of its transfers."""
        self._in_flight = 0
        self._quiet: Future[None] | None = None
        self._lock = threading.RLock()

    def begin_transfer(self) -> bool:
        """Returns whether one may be posted."""
        with self._lock:
            if self.future.done():
                return False
            self._in_flight += 1
            return True

    def end_transfer(self, *, landed: bool) -> None:
        with self._lock:
            self._in_flight -= 1
            self.unlanded -= landed
            if self._quiet and not self._in_flight:
                self._quiet.set_result(None)
            if not self.unlanded and not self.future.done():
                self.future.set_result(None)

    def fail(self, reason: str) -> None:
        with self._lock:
            if self.future.done():
                return
            if self._in_flight:
                self._quiet = running_future()
                self.future.set_exception(UnquietError(reason, self._quiet))
            else:
                self.future.set_exception(TransportError(reason))
