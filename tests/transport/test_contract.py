"""What every transport promises, checked against a peer in another process."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random

import psutil
import pytest

from kvferry_transport.base import Span, TransportError, UnquietError
from tests.transport.peer import REGION_SIZES, content, start_transport
from tests.transport.waiting import PATIENCE_S, eventually

SIZE = REGION_SIZES[0]
EVERYTHING = [Span(0, 0, 0, SIZE)]
NEVER_S = 3600.0
"""A timeout that cannot be what ends a read."""


def read(transport, endpoint, spans, timeout_s=NEVER_S):
    transport.read(endpoint, spans, timeout_s).result(PATIENCE_S)


def is_untouched(memory):
    return bytes(memory) == bytes(len(memory))


def test_a_live_peer_is_reached_and_read_whole(transport, memory, peer):
    assert transport.reaches(peer.endpoint)
    read(transport, peer.endpoint, EVERYTHING)
    assert bytes(memory) == content(peer.seed)


@pytest.mark.parametrize("block_bytes", [3_001, 368_640, 1_500_000])
def test_scattered_blocks_land_in_place_and_nowhere_else(transport, memory, peer, block_bytes):
    starts = range(0, SIZE - block_bytes, block_bytes)
    sources, targets = (Random(seed).sample(starts, len(starts) // 2) for seed in (1, 2))
    spans = [Span(0, *pair, block_bytes) for pair in zip(sources, targets, strict=True)]
    read(transport, peer.endpoint, spans)

    remote, expected = content(peer.seed), bytearray(SIZE)
    for _, source, target, length in spans:
        expected[target : target + length] = remote[source : source + length]
    assert bytes(memory) == expected


def test_one_read_may_cover_several_regions(local, peer):
    transport, regions = local
    read(transport, peer.endpoint, [Span(1, 0, 0, 4096), Span(0, SIZE - 1, 0, 1)])
    assert bytes(regions[1].view) == content(peer.seed, region=1)
    assert regions[0].view[0] == content(peer.seed)[-1]


def test_a_read_sees_what_the_peer_wrote_since_the_last(kind, transport, memory):
    source, regions = start_transport(kind)
    try:
        for word in (b"first", b"later"):
            regions[0].view[:5] = word
            read(transport, source.endpoint, [Span(0, 0, 0, 5)])
            assert memory[:5] == word
    finally:
        source.close()


@pytest.mark.parametrize("spans", [[], [Span(0, 7, 7, 0)]])
def test_an_empty_read_succeeds(transport, memory, peer, spans):
    read(transport, peer.endpoint, spans)
    assert is_untouched(memory)


def test_many_threads_may_read_at_once(transport, memory, peer):
    step = SIZE // 1024

    def start(at):
        return transport.read(peer.endpoint, [Span(0, at, at, step)], NEVER_S)

    with ThreadPoolExecutor(8) as callers:
        for future in list(callers.map(start, range(0, SIZE, step))):
            future.result(PATIENCE_S)
    assert bytes(memory) == content(peer.seed)


@pytest.mark.parametrize(
    "span",
    [
        Span(0, SIZE - 1, 0, 2),
        Span(0, 0, SIZE - 1, 2),
        Span(0, -1, 0, 1),
        Span(0, 0, -1, 1),
        Span(0, 8, 8, -1),
        Span(0, 2**64, 0, 1),
        Span(2, 0, 0, 1),
        Span(-1, 0, 0, 1),
    ],
    ids=str,
)
def test_a_span_out_of_range_fails_its_own_read_only(transport, memory, peer, span):
    bad = transport.read(peer.endpoint, [span], NEVER_S)
    read(transport, peer.endpoint, [Span(1, 0, 0, 1)])
    with pytest.raises(TransportError, match="outside"):
        bad.result(PATIENCE_S)
    assert is_untouched(memory)


@pytest.mark.parametrize("length", [0, 3, 12])
def test_a_truncated_endpoint_is_refused(transport, peer, length):
    assert not transport.reaches(peer.endpoint[:length])
    with pytest.raises(TransportError, match="malformed"):
        read(transport, peer.endpoint[:length], EVERYTHING)


def test_an_endpoint_does_not_survive_a_restart(transport, memory, start_peer, free_port):
    first = start_peer(port=free_port)
    read(transport, first.endpoint, [Span(1, 0, 0, 1)])
    first.kill()
    second = start_peer(port=free_port)

    with pytest.raises(TransportError):
        read(transport, first.endpoint, EVERYTHING)
    assert is_untouched(memory)
    read(transport, second.endpoint, EVERYTHING)
    assert bytes(memory) == content(second.seed)


def test_a_death_fails_open_and_later_reads_without_a_timeout(transport, start_peer):
    doomed = start_peer()
    read(transport, doomed.endpoint, EVERYTHING)
    doomed.freeze()
    open_reads = [transport.read(doomed.endpoint, EVERYTHING, NEVER_S) for _ in range(3)]
    with pytest.raises(TransportError, match="nothing for"):  # By then, the others are under way.
        read(transport, doomed.endpoint, EVERYTHING, timeout_s=0.05)
    doomed.kill()

    for future in open_reads:
        error = future.exception(PATIENCE_S)
        assert isinstance(error, TransportError)
        if isinstance(error, UnquietError):
            error.quiet.result(PATIENCE_S)
    with pytest.raises(TransportError):
        read(transport, doomed.endpoint, EVERYTHING)


def test_a_dead_peer_leaves_no_thread_or_descriptor_here(transport, peer, start_peer):
    read(transport, peer.endpoint, EVERYTHING)  # Libraries open some of their own on first use.
    doomed = start_peer()
    gc.collect()
    threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
    read(transport, doomed.endpoint, EVERYTHING)
    doomed.kill()

    assert eventually(lambda: set(threading.enumerate()) <= threads)
    assert eventually(lambda: psutil.Process().num_fds() <= descriptors - 2)  # Less its two pipes.


@pytest.mark.parametrize("connected", [False, True])
def test_a_read_that_timed_out_stays_quiet(transport, memory, start_peer, connected):
    frozen = start_peer()
    if connected:
        read(transport, frozen.endpoint, [Span(1, 0, 0, 1)])
    frozen.freeze()
    abandoned = transport.read(frozen.endpoint, EVERYTHING, 0.2)
    # This keeps the connection open, and is answered after whatever the first had asked for.
    patient = transport.read(frozen.endpoint, [Span(1, 0, 0, 4096)], NEVER_S)
    with pytest.raises(TransportError, match=r"nothing for 0\.2 s") as raised:
        abandoned.result(PATIENCE_S)

    if isinstance(raised.value, UnquietError):
        assert not raised.value.quiet.done()
        frozen.thaw()
        raised.value.quiet.result(PATIENCE_S)
    memory[:] = bytes(SIZE)
    frozen.thaw()
    patient.result(PATIENCE_S)
    assert is_untouched(memory)


def test_a_peer_that_thaws_can_be_read_again(transport, memory, start_peer):
    frozen = start_peer()
    frozen.freeze()
    with pytest.raises(TransportError):
        read(transport, frozen.endpoint, EVERYTHING, timeout_s=0.05)
    frozen.thaw()
    read(transport, frozen.endpoint, EVERYTHING)
    assert bytes(memory) == content(frozen.seed)


@pytest.mark.parametrize("connected", [False, True])
def test_a_frozen_peer_holds_up_neither_the_caller_nor_others(
    transport, memory, peer, start_peer, connected
):
    frozen = start_peer()
    if connected:
        read(transport, frozen.endpoint, [Span(1, 0, 0, 1)])
    frozen.freeze()
    assert transport.reaches(frozen.endpoint)
    more_than_a_queue_holds = [Span(1, at, at, 1) for at in range(0, 4096, 2)]
    stuck = transport.read(frozen.endpoint, more_than_a_queue_holds, NEVER_S)

    read(transport, peer.endpoint, EVERYTHING)
    assert bytes(memory) == content(peer.seed)
    assert not stuck.cancel()
    assert not stuck.done()


def test_close_fails_open_and_later_reads_and_stops_serving(kind, transport, start_peer):
    frozen = start_peer()
    frozen.freeze()
    closing, _ = start_transport(kind)
    stuck = closing.read(frozen.endpoint, EVERYTHING, NEVER_S)
    closing.close()

    with pytest.raises(TransportError, match="closed"):
        stuck.result(0)
    with pytest.raises(TransportError, match="closed"):
        read(closing, frozen.endpoint, EVERYTHING)
    with pytest.raises(TransportError):
        read(transport, closing.endpoint, EVERYTHING)
