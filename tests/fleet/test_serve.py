"""`kvferry serve` as a process: how it starts, what it supervises and how it ends."""

import os
import signal
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest

from kvferry_cli.launch.children import pinned_to
from kvferry_cli.launch.devices import share_cores
from kvferry_engine.resources import usable_memory_bytes
from tests.support.cluster import ROOT, Server, is_gone, run_kvferry, until
from tests.support.traffic import Stream, assert_undisturbed, new_request


@pytest.mark.extended
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_behind(cluster, ending):
    server = cluster.serve()
    stream = Stream(server, new_request(50, 1000)).wait_for(2)
    children = psutil.Process(server.process.pid).children(recursive=True)
    assert {child.pid for child in children} == {each["pid"] for each in server.workers()}
    assert len(children) == 2
    server.signal(ending)
    assert server.process.wait(60) == (-ending if ending == signal.SIGKILL else 0)
    until(lambda: all(map(is_gone, children)), timeout_s=10)
    if ending == signal.SIGTERM:
        assert len(stream.result()) == 1000


@pytest.mark.extended
def test_a_dead_worker_is_restarted_under_its_stream(cluster, solo):
    env = {"KVFERRY_PREFILL": "0", "KVFERRY_PORT": "tcp://10.0.0.1:80", "KVFERRY_KV_BLOCKS": "300"}
    server = cluster.serve(env=env)
    (worker,) = server.workers()
    assert (worker["role"], worker["total_blocks"]) == ("decode", 300)
    stream = Stream(server, new_request(50, 3000)).wait_for(2)
    os.kill(worker["pid"], signal.SIGKILL)
    assert_undisturbed([stream], solo)
    until(lambda: [each["pid"] != worker["pid"] for each in server.workers()] == [True])
    assert server.metric("kvferry_failovers_total") == 1


def test_a_busy_port_is_one_line(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_kvferry(
            "serve", tiny_model, "--grpc-port=0", env={"KVFERRY_PORT": str(port)}, forked=False
        )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert f"{port}: address already in use" in line


@pytest.mark.parametrize(
    ("model", "flag", "named"),
    [
        ("./no/such/folder", "--threads=1", "no/such/folder"),
        (None, "--block-size=24", "--block-size"),
        (None, "--transport=pigeon", "pigeon"),
    ],
)
def test_what_stops_a_start_is_one_line(tiny_model, model, flag, named):
    result = run_kvferry(
        "serve", model or tiny_model, "--port=0", "--grpc-port=0", flag, forked=False
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert named in line


def test_a_worker_killed_as_it_starts_points_to_memory(tiny_model):
    command = [sys.executable, "-m", "kvferry_cli", "serve", tiny_model, "--prefill=0"]
    with subprocess.Popen(
        [*command, "--port=0", "--grpc-port=0"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            (worker,) = until(psutil.Process(server.pid).children)
            worker.kill()
            (line,) = server.communicate(timeout=60)[1].splitlines()
        finally:
            server.kill()
    assert server.returncode == 1
    assert "memory may have run out" in line
    assert f"{usable_memory_bytes() // 2**20:,} MiB" in line


def test_workers_get_their_own_cores(monkeypatch):
    assert share_cores([0, 4, 1, 5, 2], 2) == [[0, 4], [1, 5, 2]]
    assert share_cores([0, 1], 3) == [[0, 1]] * 3
    script = [sys.executable, "-c", "import os; print(*os.sched_getaffinity(0))"]
    if hasattr(os, "sched_setaffinity"):
        cores = os.sched_getaffinity(0)
        with pinned_to([max(cores)]):
            assert int(subprocess.check_output(script)) == max(cores)
        assert os.sched_getaffinity(0) == cores
    monkeypatch.delattr(os, "sched_setaffinity", raising=False)  # As on a Mac.
    with pinned_to([0]):
        subprocess.run([sys.executable, "-c", ""], check=True)


@pytest.mark.extended
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_answers(cluster, solo, tmp_path, source):
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
        subprocess.run(build, check=True, capture_output=True)
        (target,) = tmp_path.glob("*.whl")
    elif not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    # It borrows our dependencies but not our editable install, whose .pth file is not followed.
    venv.create(tmp_path / "venv")
    (site_packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python, clean = Path(tmp_path, "venv/bin/python"), {"PYTHONPATH": ""}
    flags = ["--quiet", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    subprocess.run([python, "-m", "pip", "install", *flags, target], check=True, cwd=tmp_path)
    script = [python, "-c", "import kvferry_cli; print(kvferry_cli.__file__)"]
    found = subprocess.check_output(script, cwd=tmp_path, env=os.environ | clean, text=True)
    assert found.startswith(str(site_packages))

    command = [python.with_name("kvferry"), "serve", cluster.model, "--port=0", "--grpc-port=0"]
    server = Server(command, tmp_path / "installed.log", clean, cwd=tmp_path)
    cluster.servers.append(server)
    assert_undisturbed([Stream(server, new_request(50, 5))], solo)
    until(lambda: server.workers()[1]["kv_bytes_received"])
    assert server.get("/ui/static/main.js")[0] == 200
