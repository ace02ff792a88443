"""A source that is slow to bring its KV off its device, or that freezes with reads queued."""

import contextlib
import sys
import time

import pytest

from kvferry_worker.settings import WorkerSettings
from tests.fleet.slow_staging_worker import HELD
from tests.fleet.test_quarantine import interrupted, tokens_of
from tests.fleet.test_tickets import FETCHED, decoding, new_sequence, prefilled
from tests.support.cluster import until

pytestmark = pytest.mark.extended

FLAGS = ["--transport=zmq", "--kv-blocks=40", "--dtype=float16"]


@pytest.fixture(scope="module")
def pair(shared_cluster):
    slow = [sys.executable, "-m", "tests.fleet.slow_staging_worker"]
    return (
        shared_cluster.worker("prefill", *FLAGS, "--backend=torch", "--device=cpu:0", prefix=slow),
        shared_cluster.worker("decode", *FLAGS),
    )


@contextlib.contextmanager
def staging_held(source, reader, sequence, ticket):
    before = source.log.count(HELD)
    source.inject(hang_staging=True)
    try:
        with decoding(reader, sequence, ticket) as call:
            until(lambda: source.log.count(HELD) > before)
            yield call
    finally:
        source.inject(hang_staging=False)


def test_a_source_that_is_staging_is_not_taken_for_dead(pair):
    sequence = new_sequence(40)
    with prefilled(pair[0], sequence) as ticket, staging_held(*pair, sequence, ticket) as call:
        time.sleep(WorkerSettings.failure_timeout_s + 1)
        pair[0].inject(hang_staging=False)
        assert next(call).fetch_ended.outcome == FETCHED


def test_staging_that_outlasts_its_lease_overwrites_nothing(pair):
    device, other = pair
    abandoned, sequence = new_sequence(12), new_sequence(12)  # Too short to be cached.
    with prefilled(other, sequence) as ticket, contextlib.ExitStack() as stack:
        with decoding(device, sequence, ticket) as call:
            expected = tokens_of(call)
        with prefilled(device, abandoned) as doomed:
            reading = stack.enter_context(staging_held(device, other, abandoned, doomed))
        assert next(reading).fetch_ended.outcome != FETCHED
        with decoding(device, sequence, ticket) as call:
            assert next(call).fetch_ended.outcome == FETCHED
            device.inject(hang_staging=False)
            assert tokens_of(call) == expected
    device.wait_until_clean()


def test_queued_reads_do_not_each_wait_for_a_frozen_source(pair):
    with interrupted(*pair, [new_sequence(150) for _ in range(3)]):
        assert pair[1].log.count("the peer sent nothing") == 1
