"""`kvferry serve --topology shared-device` on the CPU kernels, where answers match bit for bit."""

import os

import psutil
import pytest

from kvferry_engine.resources import usable_threads
from tests.support.cluster import until
from tests.support.traffic import Stream, assert_undisturbed, new_request
from tests.topology.sharded import PATIENT, ranks_of

pytestmark = pytest.mark.extended


def test_one_process_serves_both_roles_and_moves_nothing(cluster):
    solo = cluster.worker("decode", PATIENT)
    server = cluster.serve(PATIENT, "--topology=shared-device", "--kv-blocks=100")
    # Together they outgrow the pool, so the streams also preempt each other.
    streams = [Stream(server, new_request(150 + 50 * each, 400)) for each in range(6)]
    assert_undisturbed(streams, solo)
    assert server.metric("kvferry_failovers_total") == 0
    (status,) = until(lambda: not (found := server.workers())[0]["pinned_blocks"] and found)
    assert status["preemptions"]
    assert status["kv_bytes_sent"] == status["kv_bytes_received"] == 0

    (worker,) = ranks_of(server)
    if psutil.LINUX and usable_threads() == len(cores := os.sched_getaffinity(0)) > 1:
        pinned = {frozenset(os.sched_getaffinity(each.id)) for each in worker.threads()}
        prefill, decode = pinned - {frozenset(cores)}
        assert prefill | decode == cores
        assert not prefill & decode
