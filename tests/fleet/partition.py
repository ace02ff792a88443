"""Two prefill and two decode hosts, under delay and partitions. test_chaos.py runs this."""

import random
import sys
from pathlib import Path

from tests.support.cluster import Cluster, state_of, until, wait_for_ready
from tests.support.network import Network
from tests.support.traffic import Load, Stream, assert_undisturbed, new_request

TIMEOUT = "--failure-timeout=2"


def some_stream(server):
    return Stream(server, new_request(random.randrange(20, 300), random.randrange(20, 200)))


def run(cluster):
    network, hosts = Network(), {}
    for role in ("prefill", "prefill", "decode", "decode"):
        host, prefix = network.add_host()
        hosts[cluster.worker(role, f"--host={host}", TIMEOUT, prefix=prefix, step_s=0.005)] = host
    prefill, _, decode, other_decode = hosts
    solo = cluster.worker("decode")
    coordinator = cluster.coordinator(hosts, TIMEOUT)

    def let_requests_pass():
        count = len(load.streams)
        until(lambda: len(load.streams) > count + 6)

    with Load(coordinator, 6, some_stream) as load:
        network.delay_s = 0.04
        until(lambda: decode["kv_bytes_received"] and other_decode["kv_bytes_received"])
        let_requests_pass()
        assert decode["prefill_tokens"] == other_decode["prefill_tokens"] == 0
        assert 'transport="zmq"' in decode.get("/metrics")[1], "shm must not cross hosts"

        network.delay_s = 0.005
        for worker in (decode, prefill):
            until(lambda worker=worker: worker["running"])
            network.isolate(hosts[worker])
            until(lambda worker=worker: state_of(coordinator, worker) == "down")
            let_requests_pass()
            network.cuts = set()
            wait_for_ready(coordinator, 4)

        # The coordinator still hears both, so only the failing transfers can tell it.
        network.cuts = {frozenset([hosts[prefill], hosts[decode]])}
        until(lambda: any(each["avoided_sources"] for each in coordinator.workers()))
        let_requests_pass()
        network.cuts = set()

    assert_undisturbed(load.streams, solo)
    assert coordinator.metric("kvferry_failovers_total") > 0
    for worker in hosts:
        worker.wait_until_clean()


if __name__ == "__main__":
    with Cluster(*map(Path, sys.argv[1:])) as cluster:
        run(cluster)
