"""`kvferry certify`, as a user runs it."""

import json
import socket
from pathlib import Path

import pytest

from kvferry_cli.flags import Topology, TopologyFlags, WorkerFlags
from kvferry_cli.launch.certified import choose_workers
from kvferry_common.errors import StartupError
from tests.support.cluster import run_kvferry
from tests.support.nxdi_stand_in import standing_in

SMALL = ("--threads=1", "--kv-blocks=16", "--max-model-len=128")
CHECKS = ["start", "reference", "logits", "batch", "KV out", "KV in", "handoff", "move"]
CHECKS += ["step time", "prefill rate", "handoff rate", "aged pool", "aged handoff rate"]
FIGURES = ["step, one stream", "step, a batch", "prefill"]
FIGURES += [f"{what}, {pool} pool" for pool in ("fresh", "aged") for what in ("handoff", "stall")]


def certify(model, folder, *flags, env=()):
    path = folder / "report.json"
    ended = run_kvferry("certify", model, f"--report={path}", *flags, env=env, forked=False)
    assert "Traceback" not in ended.stderr
    return ended, json.loads(path.read_text())


def assert_all_passed(ended, report):
    assert ended.stdout.splitlines()[-1] == "All checks passed.", ended.stdout + ended.stderr
    assert (ended.returncode, report["format_version"], report["passed"]) == (0, 1, True)
    assert [each["check"] for each in report["checks"]] == CHECKS
    assert [each["name"] for each in report["figures"]] == FIGURES
    assert all(each["value"] > 0 for each in report["figures"] if "stall" not in each["name"])
    assert all(name in ended.stdout for name in CHECKS + FIGURES)
    assert "[6/11] move" in ended.stderr


def detail(report, check):
    return next(each["detail"] for each in report["checks"] if each["check"] == check)


@pytest.mark.extended
def test_the_kernels_pass_with_the_same_bits_over_the_chosen_transport(tiny_model, tmp_path):
    flags = "--threads=1", "--kv-blocks=48", "--transport=zmq"
    keys = {"KVFERRY_API_KEY": "a-key-for-this-test"}
    ended, report = certify(tiny_model, tmp_path, *flags, env=keys)
    assert_all_passed(ended, report)
    assert (
        detail(report, "handoff") == "from the prefill worker over zmq, logprobs have the same bits"
    )
    assert detail(report, "batch").startswith("results do not depend on it")
    assert (report["flags"]["backend"], report["architecture"]["model_type"]) == (
        "kernels",
        "llama",
    )


@pytest.mark.extended
def test_one_worker_on_a_device_passes_with_the_cpu_as_its_peer(tiny_model, tmp_path):
    # As in the Neuron image, where the reference must not follow the variable.
    device = {"KVFERRY_DEVICE": "cpu:0"}
    ended, report = certify(tiny_model, tmp_path, *SMALL, "--role=decode", env=device)
    assert_all_passed(ended, report)
    backends = [each["arithmetic"].partition(",")[0] for each in report["workers"]]
    assert backends == ["torch on cpu:0", "kernels on cpu"]
    assert detail(report, "handoff").startswith("from the CPU reference")


@pytest.mark.extended
def test_two_workers_on_the_stand_in_for_nxdi_pass(tiny_model, tmp_path):
    flags = ["--device=neuron", "--tensor-parallel-size=2", "--max-num-seqs=4", "--block-size=32"]
    flags += [f"--compile-cache={tmp_path / 'graphs'}"]
    with standing_in():
        ended, report = certify(tiny_model, tmp_path, *SMALL, *flags)
    assert_all_passed(ended, report)
    assert [each["arithmetic"].split()[0] for each in report["workers"]] == ["nxdi"] * 2 + [
        "kernels"
    ]


@pytest.mark.extended
def test_a_failure_exits_with_1_and_its_report_gives_nothing_away(tiny_model, tmp_path):
    model = tmp_path / "a-private-name"
    model.mkdir()
    for each in tiny_model.iterdir():
        (model / each.name).write_bytes(each.read_bytes()[: 99 if "safet" in each.name else None])
    secrets = {"HF_TOKEN": "a-hub-token", "KVFERRY_CLUSTER_SECRET": "a-secret-for-this-test"}
    flags = ["--api-key=a-key", "--advertise-host=a-node", f"--compile-cache={Path.home()}/graphs"]
    ended, report = certify(model, tmp_path, "--role=prefill", *flags, env=secrets)
    last = ended.stdout.splitlines()[-1]
    assert (ended.returncode, report["passed"]) == (1, False)
    assert last.startswith("FAILED: start: ")
    assert str(model) in last
    private = [model.name, str(tmp_path), f"{Path.home()}/", "a-key", "a-node", *secrets.values()]
    assert [each for each in private if each in json.dumps(report)] == []
    assert socket.gethostname() not in report["host"].values()


def test_a_report_that_cannot_be_written_is_refused_before_any_work(tmp_path):
    ended = run_kvferry("certify", "no-such-model", f"--report={tmp_path}/no/report.json")
    assert ended.returncode == 2
    assert ended.stderr.startswith("error: cannot write")


@pytest.mark.parametrize(
    ("size", "topology", "roles"),
    [
        (32, TopologyFlags(), ["prefill", "decode"]),
        (64, TopologyFlags(), ["decode"]),
        (8, TopologyFlags(device_ids="0-7"), ["decode"]),
        (8, TopologyFlags(Topology.SHARED_DEVICE), ["decode"]),
    ],
)
def test_a_model_that_fills_the_devices_gets_one_worker(monkeypatch, size, topology, roles):
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "0-63")
    flags = WorkerFlags(device="neuron", tensor_parallel_size=size)
    chosen = choose_workers(None, flags, topology, print)
    assert [each.role for each in chosen] == roles
    # Or it would not find the graphs that were prepared for its role.
    assert not any(each.flags.all_buckets for each in chosen)


@pytest.mark.parametrize(
    ("topology", "message"),
    [
        (TopologyFlags(nnodes=2, node_rank=0, master_addr="127.0.0.1"), "runs on one host"),
        (TopologyFlags(prefill_device_ids="0-1", decode_device_ids="1-2"), "overlap"),
        (TopologyFlags(device_ids="0"), "would run 2 ranks"),
    ],
)
def test_a_layout_that_cannot_run_is_refused(monkeypatch, topology, message):
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "0-63")
    with pytest.raises(StartupError, match=message):
        choose_workers(None, WorkerFlags(device="neuron", tensor_parallel_size=2), topology, print)
