"""Shares a machine's cores among its workers, so that a prefill never takes a decoder's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


def share_cores(cores: list[int], workers: int) -> list[list[int]]:
    """With more workers than cores there is nothing to protect, and the system does better."""
    if workers > len(cores):
        return [cores] * workers
    bounds = [len(cores) * index // workers for index in range(workers + 1)]
    return [cores[bounds[index] : bounds[index + 1]] for index in range(workers)]


@contextmanager
def pinned_to(cores: list[int]) -> Iterator[None]:
    """Processes started within inherit the cores, on systems that can pin."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
