"""The command as a process, with a private cluster."""

import signal
import subprocess
import sys

import psutil
import pytest
from typer.testing import CliRunner

from kvferry_cli.main import app
from tests.support.batch_files import answers, errors, request, write_lines
from tests.support.cluster import is_gone, run_kvferry, until


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-i missing -o out", "missing: No such file"),
        ("-i in -o no/folder/out", "no/folder/out: No such file"),
        ("-i in -o ./in", "in is the input"),
        ("-i in -o .", "must be a regular file"),
        ("-i empty -o out", "empty holds no requests"),
        ("-i in -o out --url localhost:1", "--url must be like"),
        ("-i in -o out --url http://127.0.0.1:1 --model m", "either --url or --model"),
        ("-i in -o out --url http://127.0.0.1:1 --tls", "must start with https://"),
        ("-i in -o out -- --device cuda", "only --model takes flags"),
        ("-i in -o out --model m -- --host ::", "a private cluster takes no --host"),
    ],
)
def test_what_stops_a_run_is_named(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "in", [request("a")])
    write_lines(tmp_path / "empty", [""])
    result = CliRunner().invoke(app, ["batch", *arguments.split()], env={"KVFERRY_MODEL": "stray"})
    assert result.exit_code == 2
    assert cause in result.output.splitlines()[-1]


def heed_ctrl_c():
    """A shell starts its background jobs, and so perhaps this test, with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.extended
def test_runs_that_are_killed_add_up_to_an_undisturbed_one(tiny_model, tmp_path):
    lines = [request(str(n), seed=n, max_tokens=200, ignore_eos=True) for n in range(40)]
    source, output = write_lines(tmp_path / "in", [*lines, "bad"]), tmp_path / "out"
    command = ["batch", "-i", source, "--model", tiny_model]
    flags = ["--", "--threads=1"]

    def finished_lines():
        written = output.read_bytes().split(b"\n")[:-1] if output.exists() else []
        return {line for line in written if b'"error": null' in line}

    finished = set()
    for ending, status in [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)]:
        slowly = [sys.executable, "-m", "kvferry_cli", *command, "-o", output, "--concurrency=1"]
        with subprocess.Popen(
            [*slowly, *flags], stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c
        ) as process:
            until(lambda: len(finished_lines()) > len(finished) + 2, 240)  # noqa: B023
            cluster = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(ending)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode == status
        assert len(cluster) >= 2
        until(lambda: all(map(is_gone, cluster)))  # noqa: B023
        assert finished < finished_lines()
        finished = finished_lines()

    assert len(finished) < 40
    result = run_kvferry(*command, "-o", output, *flags, forked=False)
    assert result.returncode == 1
    assert f"40 of 41 answered ({len(finished)} earlier), 1 failed" in result.stderr
    assert finished < finished_lines()
    assert list(errors(output)) == [41]
    run_kvferry(*command, "-o", tmp_path / "undisturbed", *flags)
    assert answers(output) == answers(tmp_path / "undisturbed")


@pytest.mark.extended
def test_a_private_cluster_that_dies_is_not_waited_for(tiny_model, tmp_path):
    lines = [request(str(n), max_tokens=200, ignore_eos=True) for n in range(1000)]
    source, output = write_lines(tmp_path / "in", lines), tmp_path / "out"
    command = [sys.executable, "-m", "kvferry_cli", "batch", "-i", source, "-o", output]
    command += ["--model", tiny_model, "--concurrency=1", "--max-wait=60", "--", "--threads=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        until(lambda: output.exists() and output.stat().st_size, 240)
        (serve,) = psutil.Process(process.pid).children()
        serve.kill()
        assert "the private cluster is gone" in process.stderr.read()
    assert process.returncode == 2
    assert answers(output)
    assert not errors(output)
