"""Chooses workers by predicted cost, in units of the time that it takes to prefill one token."""

import itertools
from collections.abc import Collection, Iterator
from typing import Generic, NamedTuple, TypeVar

from kvferry_common.errors import OverloadedError
from kvferry_common.fleet import Role, State
from kvferry_coordinator.demand import STREAM_TOKENS, Demand
from kvferry_coordinator.pairs import Pairs
from kvferry_coordinator.settings import CoordinatorSettings, Disaggregate
from kvferry_coordinator.views import Placement, SequenceView, WorkerView

Worker = TypeVar("Worker", bound=WorkerView)

_HARMLESS_PREFILL_TOKENS = 16
"""So few take a decoder about as long as one more step."""
_FETCHES_PER_PREFILL = 50
_STREAM_COST = 256
"""Of sharing every step of an answer with one more stream."""
_NO_ROOM_COST = 1_000_000
_MOVES_PER_WAVE = 16
"""Streams leave in waves, so that none is paused while its last copy queues behind a bulk one."""


class Route(NamedTuple, Generic[Worker]):
    worker: Worker
    """It computes the next token."""
    prefill_tokens: int
    cache_peer: Worker | None
    """It has a longer prefix cached than `worker`."""
    decoder: Worker | None
    """It takes over after that token. If None, `worker` goes on to the end."""


class Router:
    def __init__(self, settings: CoordinatorSettings) -> None:
        self.pairs = Pairs()
        self.pooled = settings.elastic
        """Whether roles are ignored for now."""
        self._settings = settings
        self._demand = Demand()
        self._turns = itertools.count(1)

    def route(
        self, sequence: SequenceView, workers: Collection[Worker], now: float
    ) -> Route[Worker] | None:
        """None if no worker can run the sequence. One that has not begun may be refused."""
        sources = [each for each in workers if each.status.state in (State.READY, State.DRAINING)]
        cached = {each: each.cached_tokens(sequence) for each in sources}
        uncached = len(sequence.tokens) - max(cached.values(), default=0)
        self._note_demand(uncached, sequence.remaining, now)
        suitable = [each for each in sources if each.suits(sequence)]
        # A draining worker is better than a broken stream.
        last_resort = suitable if sequence.fingerprint else []
        usable = [each for each in suitable if each.ready] or last_resort
        if not usable:
            return None
        starts = {each: self._start_on(each, sequence, cached, now) for each in usable}
        options = list(self._options(sequence, starts, cached, now))
        if sequence.fingerprint is None:
            options = [(cost, route) for cost, route in options if not _is_full(route)]
            if not options:
                raise OverloadedError("every worker's queue is full")

        def preference(option: tuple[int, Route[Worker]]) -> tuple[int, int, int]:
            cost, route = option
            return cost, (route.decoder or route.worker).last_chosen, route.worker.last_chosen

        _, route = min(options, key=preference)
        route.worker.last_chosen = (route.decoder or route.worker).last_chosen = next(self._turns)
        return route

    def observe(self, workers: Collection[WorkerView], now: float) -> None:
        """Takes note of the work that is still going on."""
        self._note_demand(0, 0, now)
        for worker in workers if self._settings.elastic else ():
            for each in worker.placements:
                self._note_demand(each.prefill_tokens, each.sequence.remaining, now)

    def next_move(self, workers: Collection[Worker], now: float) -> tuple[Placement, Worker] | None:
        """A running sequence that would be better off on another worker."""
        for source in workers:
            draining = source.status.state == State.DRAINING
            must_leave = draining or not self._decodes(source)
            if not must_leave and not self._settings.elastic:
                continue
            wave = [each for each in source.placements if each.leaving]
            if len(wave) >= _MOVES_PER_WAVE or any(each.copied for each in wave):
                continue
            peers = [
                each
                for each in workers
                if each is not source and each.ready and self._can_pair(source, each, now)
            ]
            targets = [each for each in peers if self._decodes(each)] or (peers if draining else [])
            if not must_leave:
                targets = [each for each in targets if each.streams + 1 < source.streams]
            for target in sorted(targets, key=lambda each: each.streams):
                for placement in source.placements:
                    sequence, since = placement.sequence, placement.movable_from
                    worthwhile = draining or sequence.remaining > STREAM_TOKENS
                    fits = worthwhile and since is not None and since <= now
                    if fits and target.suits(sequence) and target.has_room_for(sequence):
                        return placement, target
        return None

    def _note_demand(self, prefill_tokens: int, tokens_to_go: int, now: float) -> None:
        self._demand.note(prefill_tokens, tokens_to_go, now)
        self.pooled = self._settings.elastic and not self._demand.is_mixed(now)

    def _decodes(self, worker: WorkerView) -> bool:
        return self.pooled or worker.status.role == Role.DECODE

    def _can_pair(self, source: WorkerView, reader: WorkerView, now: float) -> bool:
        avoided = self.pairs.avoided_sources(reader, now)
        return source.fingerprint == reader.fingerprint and source not in avoided

    def _start_on(
        self, worker: Worker, sequence: SequenceView, cached: dict[Worker, int], now: float
    ) -> tuple[int, Route[Worker]]:
        """What it costs this worker to get to the next token."""
        holders = [each for each in cached if self._can_pair(each, worker, now)]
        holder = max(holders, key=lambda each: (cached[each], each is worker))
        known = max(cached[holder], worker.expected_tokens(sequence))
        missing = len(sequence.tokens) - known
        fetch_cost = (cached[holder] - cached[worker]) // _FETCHES_PER_PREFILL
        # Computing counts twice: it delays this sequence, and also whichever comes next.
        cost = worker.prefill_backlog + 2 * missing + fetch_cost
        return cost, Route(worker, missing, None if holder is worker else holder, None)

    def _options(
        self,
        sequence: SequenceView,
        starts: dict[Worker, tuple[int, Route[Worker]]],
        cached: dict[Worker, int],
        now: float,
    ) -> Iterator[tuple[int, Route[Worker]]]:
        mode = self._settings.disaggregate
        prefillers = [each for each in starts if not self._decodes(each)]
        for decoder in [each for each in starts if self._decodes(each)] or prefillers:
            crowding = decoder.streams * _STREAM_COST
            crowding += 0 if decoder.has_room_for(sequence) else _NO_ROOM_COST
            harmless = len(sequence.tokens) - cached[decoder] <= _HARMLESS_PREFILL_TOKENS
            splits = mode is Disaggregate.ALWAYS or (mode is Disaggregate.AUTO and not harmless)
            partners = [each for each in prefillers if self._can_pair(each, decoder, now)]
            if not (splits and partners and self._decodes(decoder)):
                cost, route = starts[decoder]
                yield crowding + cost, route
                continue
            known = max(cached[decoder], decoder.expected_tokens(sequence))
            fetch_cost = (len(sequence.tokens) - known) // _FETCHES_PER_PREFILL
            for cost, route in map(starts.__getitem__, partners):
                if sequence.remaining == 1:
                    yield cost, route
                else:
                    yield crowding + cost + fetch_cost, route._replace(decoder=decoder)


def _is_full(route: Route[Worker]) -> bool:
    return route.worker.full or (route.decoder is not None and route.decoder.full)
