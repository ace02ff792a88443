"""Which bytes of a region peers may read."""

import bisect
import threading
from collections.abc import Iterable


class Loans:
    """Counts how often each byte is lent. Any thread may use it."""

    def __init__(self) -> None:
        # Each count holds from its start up to the next, and differs from its neighbours.
        self._starts = [0]
        self._counts = [0]
        self._lock = threading.Lock()

    def change(self, extents: Iterable[range], by: int) -> None:
        with self._lock:
            for extent in filter(None, extents):
                first, end = self._split(extent.start), self._split(extent.stop)
                for index in range(first, end):
                    self._counts[index] += by
                for index in (end, first):
                    if index and self._counts[index] == self._counts[index - 1]:
                        del self._starts[index], self._counts[index]

    def covers(self, offset: int, length: int) -> bool:
        with self._lock:
            first = bisect.bisect_right(self._starts, offset) - 1
            end = bisect.bisect_left(self._starts, offset + length)
            return all(count > 0 for count in self._counts[first:end])

    def _split(self, offset: int) -> int:
        """Returns the index of a count that starts at the offset."""
        index = bisect.bisect_left(self._starts, offset)
        if self._starts[index : index + 1] != [offset]:
            self._starts.insert(index, offset)
            self._counts.insert(index, self._counts[index - 1])
        return index
