"""Workers that span hosts, started by flags and by torchrun."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.cluster import ROOT, run_kvferry
from tests.support.fabrics import need
from tests.support.models import assert_matches_reference
from tests.support.ports import unused_port
from tests.topology.sharded import PATIENT, assert_gone, assert_right, greedy, ranks_of

pytestmark = pytest.mark.extended


def test_one_worker_spans_two_hosts(tiny_model, tmp_path, reference):
    isolated = ["unshare", "--map-root-user", "--net"]
    need(
        all(map(shutil.which, ("unshare", "nsenter", "ip")))
        and os.access("/dev/net/tun", os.W_OK)
        and not subprocess.call([*isolated, "true"]),
        "this needs Linux with iproute2, /dev/net/tun and user namespaces",
    )
    command = [*isolated, sys.executable, "-m", "tests.topology.two_hosts", tiny_model, tmp_path]
    answers = json.loads(subprocess.check_output(command, cwd=ROOT, timeout=280))
    assert [len(answer) for _, answer in answers] == [8, 60]
    for (prompt, _), answer in answers:
        assert_matches_reference(reference, prompt, *zip(*answer, strict=True))


def test_serve_spans_hosts_by_torchruns_variables(cluster, reference):
    port = unused_port()
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    flags = (PATIENT, "--tensor-parallel-size=2", "--prefill=0")
    first, second = (cluster.serve(*flags, env={**variables, "RANK": rank}) for rank in "01")
    request = greedy(50, 4)
    assert_right(reference, request, request.answer(first))
    ranks = ranks_of(first) + ranks_of(second)
    assert len(ranks) == 2
    first.signal(signal.SIGTERM)
    assert (first.process.wait(60), second.process.wait(60)) == (0, 0)
    assert_gone(ranks)


@pytest.mark.parametrize("rank", [0, 3])
def test_serve_refuses_more_hosts_than_its_kv_can_stay_within(tiny_model, rank):
    hosts = ("--nnodes=4", f"--node-rank={rank}", "--master-addr=127.0.0.1")
    ports = ("--port=0", "--grpc-port=0")
    refused = run_kvferry("serve", tiny_model, "--tensor-parallel-size=4", *hosts, *ports)
    assert refused.returncode == 1
    assert "must divide this model's KV heads (2); it may be 1, 2." in refused.stderr
