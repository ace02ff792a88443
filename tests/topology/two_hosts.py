"""One worker on two hosts hands KV to one on a third. test_hosts.py runs this."""

import json
import re
import signal
import sys
import urllib.request
from pathlib import Path

from tests.support.cluster import Cluster, until
from tests.support.network import Network
from tests.support.traffic import Stream
from tests.topology.sharded import PATIENT, greedy

SECRET = {"KVFERRY_CLUSTER_SECRET": "known-to-these-three-hosts"}


def run(cluster):
    """Returns requests and their answers, for the test to check."""
    network = Network()
    (first, on_first), (second, on_second), (third, on_third) = (
        network.add_host() for _ in range(3)
    )

    def start(role, host, prefix, *flags, **faults):
        flags = (PATIENT, f"--host={host}", *flags)
        return cluster.worker(role, *flags, prefix=prefix, env=SECRET, **faults)

    spanning = ("--tensor-parallel-size=2", "--nnodes=2", f"--master-addr={first}")
    unguarded = cluster.worker("prefill", *spanning, "--node-rank=0", prefix=on_first)
    assert unguarded.process.wait(120) == 1
    assert "could join as a rank" in unguarded.log

    follower = start("prefill", second, on_second, *spanning, "--node-rank=1")
    leader = start("prefill", first, on_first, *spanning, "--node-rank=0", step_s=0.05)
    decode = start("decode", third, on_third)
    coordinator = cluster.coordinator([leader, decode], PATIENT, env=SECRET)

    handed_over = Stream(coordinator, greedy(200, 8))
    handed_over.result()
    _, status = until(lambda: (found := coordinator.workers())[1]["generated_tokens"] and found)
    assert status["kv_bytes_received"]
    assert status["prefill_tokens"] == status["failed_fetches"] == 0
    assert 'transport="zmq"' in decode.get("/metrics")[1]

    probes = until(lambda: re.search(r"probes on (\S+)", follower.log))[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert opener.open(f"http://{probes}/health").status == 200

    # SIGTERM to the second host drains the whole worker.
    drained = Stream(leader, greedy(20, 60)).wait_for(2)
    follower.signal(signal.SIGTERM)
    assert (leader.process.wait(120), follower.process.wait(60)) == (0, 0)
    return [(each.request, each.result()) for each in (handed_over, drained)]


if __name__ == "__main__":
    with Cluster(*map(Path, sys.argv[1:])) as cluster:
        answers = [
            (request, [(token, each.logprob) for token, each in answer])
            for request, answer in run(cluster)
        ]
    print(json.dumps(answers))
