"""A rank that dies or freezes takes its whole worker out, and no stream notices."""

import signal

import pytest

from tests.support.cluster import wait_for_ready
from tests.support.traffic import Stream
from tests.topology.sharded import PATIENT, assert_gone, assert_right, greedy, ranks_of

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def spare(shared_cluster):
    """A prefill worker, which decodes only once the decoder is gone."""
    return shared_cluster.worker("prefill", PATIENT)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_losing_a_rank_breaks_no_stream(cluster, spare, reference, fault):
    # A death must be noticed without the timeout, and the coordinator must not need its own.
    timeout = "--failure-timeout=" + ("8" if fault == signal.SIGSTOP else "1000")
    sharded = cluster.worker("decode", "--tensor-parallel-size=2", timeout, step_s=0.05)
    coordinator = cluster.coordinator([spare, sharded], "--failure-timeout=1000")
    streams = [Stream(coordinator, greedy(60, 200)) for _ in range(3)]
    for stream in streams:
        stream.wait_for(4)
    assert sharded["kv_bytes_received"]
    assert (sharded["running"], sharded["prefill_tokens"]) == (3, 0)
    (rank,) = ranks_of(sharded)
    rank.send_signal(fault)

    assert sharded.process.wait(60) == 1
    assert "exiting: rank 1 " in sharded.log
    assert_gone([rank])
    for stream in streams:
        assert_right(reference, stream.request, stream.result())
    assert coordinator.metric("kvferry_failovers_total") == 3
    wait_for_ready(coordinator, 1)
