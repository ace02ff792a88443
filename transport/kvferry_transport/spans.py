"""Checks, merges and batches spans."""

from collections.abc import Iterable, Iterator, Sequence

from kvferry_transport.base import Span, TransportError

_MAX_OFFSET = 2**63


def fits(region_sizes: Sequence[int], region: int, offset: int, length: int) -> bool:
    return (
        0 <= region < len(region_sizes) and 0 <= offset <= offset + length <= region_sizes[region]
    )


def check_spans(spans: Iterable[Span], local_sizes: Sequence[int]) -> None:
    """Checks all that can be known without the peer."""
    for span in spans:
        if not fits(local_sizes, span.region, span.local_offset, span.length):
            raise TransportError(f"{span} is outside this worker's memory")
        if not 0 <= span.remote_offset < _MAX_OFFSET:
            raise TransportError(f"{span} is outside the peer's memory")


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Joins neighbours in the list that are adjacent on both sides, and drops empty spans."""
    merged: list[Span] = []
    for span in spans:
        if merged and _continues(merged[-1], span):
            merged[-1] = merged[-1]._replace(length=merged[-1].length + span.length)
        elif span.length:
            merged.append(span)
    return merged


def batch_spans(spans: Iterable[Span], max_bytes: int, max_spans: int) -> Iterator[list[Span]]:
    """Groups spans in order, cutting those that cross the end of a batch."""
    batch: list[Span] = []
    room = max_bytes
    for region, remote_offset, local_offset, length in spans:
        done = 0
        while done < length:
            step = min(length - done, room)
            batch.append(Span(region, remote_offset + done, local_offset + done, step))
            done += step
            room -= step
            if not room or len(batch) == max_spans:
                yield batch
                batch, room = [], max_bytes
    if batch:
        yield batch


def _continues(first: Span, second: Span) -> bool:
    return (
        second.region == first.region
        and second.remote_offset == first.remote_offset + first.length
        and second.local_offset == first.local_offset + first.length
    )
