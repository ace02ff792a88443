"""What the policies know about sequences and workers. No sockets, no clocks."""

import itertools
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field

from kvferry.v1 import admin_pb2, worker_pb2
from kvferry_common.block_hashes import HashChain
from kvferry_common.fleet import State


@dataclass(eq=False)
class SequenceView:
    tokens: list[int]
    """The token log: the prompt, then all that has been passed on to the client."""
    longest: int
    cache_salt: str = ""
    fingerprint: worker_pb2.Fingerprint | None = None
    """Set by the first token. From then on only workers with the same may continue."""
    _chains: dict[int, HashChain] = field(default_factory=dict)

    @property
    def remaining(self) -> int:
        return self.longest - len(self.tokens)

    def hashes(self, block_size: int) -> list[bytes]:
        """Of the blocks that a cache could supply, which never include the last token."""
        if block_size not in self._chains:
            self._chains[block_size] = HashChain(self.tokens, block_size, self.cache_salt)
        blocks = range((len(self.tokens) - 1) // block_size)
        return list(map(self._chains[block_size].of_block, blocks))


@dataclass(eq=False)
class Placement:
    """A sequence that this coordinator has put on a worker."""

    sequence: SequenceView
    decodes: bool
    prefill_tokens: int = 0
    """What the worker must compute before the next token."""
    movable_from: float | None = None
    """When it may next be moved; None while it is arriving or leaving."""
    leaving: bool = False
    copied: bool = False
    """Its next worker has all but its latest blocks."""


class WorkerView:
    def __init__(self, address: str, description: worker_pb2.WorkerDescription) -> None:
        self.address = address
        self.description = description
        self.fingerprint = description.fingerprint
        self.status = admin_pb2.WorkerStatus()
        self.placements: dict[Placement, list[bytes]] = {}
        self.last_chosen = 0
        self.suspect = False
        """It refused or lost a call, and has not reported since."""
        self._cached: set[bytes] = set()
        self._expected: Counter[bytes] = Counter()
        self._foreign = 0

    @property
    def ready(self) -> bool:
        return self.status.state == State.READY and not self.suspect

    @property
    def full(self) -> bool:
        return len(self.placements) + self._foreign >= self.description.max_sequences

    @property
    def streams(self) -> int:
        """Sequences that decode here and will stay, those of other coordinators included."""
        return self._foreign + sum(each.decodes and not each.leaving for each in self.placements)

    @property
    def prefill_backlog(self) -> int:
        # The report covers every coordinator, but not what was sent since.
        own = sum(each.prefill_tokens for each in self.placements)
        return max(own, self.status.pending_prefill_tokens)

    def has_room_for(self, sequence: SequenceView) -> bool:
        if len(self.placements) + self._foreign >= self.description.batch_sequences:
            return False
        arriving = [each.sequence for each in self.placements if each.movable_from is None]
        tokens = sum(len(each.tokens) for each in [sequence, *arriving])
        free_blocks = self.status.total_blocks - self.status.pinned_blocks
        return tokens // self.fingerprint.block_size + self.streams < free_blocks

    def suits(self, sequence: SequenceView) -> bool:
        fits = sequence.longest <= self.description.max_sequence_tokens
        return fits and not self.suspect and sequence.fingerprint in (None, self.fingerprint)

    def cached_tokens(self, sequence: SequenceView) -> int:
        return self._prefix_in(self._cached, sequence)

    def expected_tokens(self, sequence: SequenceView) -> int:
        """The prefix that sequences placed here will bring, such as a request's other choices."""
        return self._prefix_in(self._expected, sequence)

    def place(self, placement: Placement) -> None:
        self.placements[placement] = placement.sequence.hashes(self.fingerprint.block_size)
        self._expected.update(self.placements[placement])

    def remove(self, placement: Placement) -> None:
        for block_hash in self.placements.pop(placement):
            if (count := self._expected.pop(block_hash)) > 1:
                self._expected[block_hash] = count - 1

    def update(self, report: worker_pb2.WatchResponse) -> None:
        self.status = report.status
        self.suspect = False
        self._cached.difference_update(report.evicted)
        self._cached.update(report.cached)
        self._foreign = max(0, report.status.running - len(self.placements))

    def note_full(self) -> None:
        """Until its next report: other coordinators have filled it since the last."""
        self._foreign = self.description.max_sequences

    def _prefix_in(self, known: Container[bytes], sequence: SequenceView) -> int:
        size = self.fingerprint.block_size
        return size * len(list(itertools.takewhile(known.__contains__, sequence.hashes(size))))
