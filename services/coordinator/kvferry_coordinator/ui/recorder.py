"""Keeps the timelines of open and recent sequences, in bounded memory."""

import asyncio
import bisect
import contextvars
import itertools
import time
from collections import deque

from kvferry_coordinator.token_log import TokenLog
from kvferry_coordinator.ui.history import HISTORY_S, INTERVAL_S, History, Interval
from kvferry_coordinator.ui.recording import Recording
from kvferry_coordinator.ui.timeline import Timeline

RECENT = 1000
NOTABLE = 50
"""Under load nothing is recent for long, so this many disturbed sequences are kept besides, and
as many of each minute's slowest."""
_MINUTE_S = 60


class Recorder:
    """While sequences are open a timer samples them, which spares the path of each token."""

    def __init__(self) -> None:
        self.history = History()
        self._open: set[Recording] = set()
        self._recent: deque[Timeline] = deque(maxlen=RECENT)
        self._disturbed: deque[Timeline] = deque(maxlen=NOTABLE)
        self._slowest: deque[tuple[float, list[Timeline]]] = deque(
            maxlen=round(HISTORY_S / _MINUTE_S)
        )
        self._ticking = False

    def begin(self, request_id: str, log: TokenLog) -> Recording:
        recording = Recording(request_id, log, self.history)
        self._open.add(recording)
        if not self._ticking:
            self._start_interval()
        return recording

    def end(self, recording: Recording, outcome: str) -> None:
        now, timeline = time.monotonic(), recording.up_to_date()
        self._open.remove(recording)
        recording.sample(now)
        timeline.ended_s, timeline.outcome = now - timeline.started, outcome
        self._recent.append(timeline)
        if timeline.disturbed:
            self._disturbed.append(timeline)
        self._keep_if_slow(timeline, now // _MINUTE_S)

    def timelines(self) -> list[Timeline]:
        """All that are kept, the newest first."""
        slowest = (timelines for _, timelines in self._slowest)
        running = (recording.up_to_date() for recording in self._open)
        kept = dict.fromkeys(itertools.chain(*slowest, self._disturbed, self._recent, running))
        return sorted(kept, key=lambda each: each.started, reverse=True)

    def _keep_if_slow(self, timeline: Timeline, minute: float) -> None:
        if not self._slowest or self._slowest[-1][0] != minute:
            self._slowest.append((minute, []))
        _, slowest = self._slowest[-1]
        bisect.insort(slowest, timeline, key=lambda each: -each.wait_s)
        del slowest[NOTABLE:]

    def _start_interval(self) -> None:
        self.history.current, self._ticking = Interval(), True
        # In a context of its own, or the timer would keep the first request's alive.
        asyncio.get_running_loop().call_later(INTERVAL_S, self._tick, context=contextvars.Context())

    def _tick(self) -> None:
        now = time.monotonic()
        for recording in self._open:
            recording.sample(now)
        self.history.close_interval(now)
        self._ticking = False
        if self._open:
            self._start_interval()
