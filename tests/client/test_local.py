"""`kvferry.local`, with real processes."""

import json
import logging
import os
import signal
import subprocess
import sys

import openai
import psutil
import pytest

import kvferry
from kvferry._local import _argument
from tests.support.cluster import is_gone, until

FORKS_AND_WAITS = """
import json, os, sys, time, kvferry
with kvferry.local(sys.argv[1], prefill=0, threads=1) as client:
    if not (fork := os.fork()):
        time.sleep(300)
        os._exit(0)
    print(json.dumps([fork, client.status().workers[0].pid]), flush=True)
    time.sleep(300)
"""


@pytest.mark.extended
def test_a_private_cluster_from_start_to_end(tiny_model, monkeypatch, caplog, capfd):
    stray = {"PREFILL": "0", "HOST": "no.such.host.invalid", "API_KEY": "theirs", "DEVICE": "cuda"}
    for name, value in stray.items():
        monkeypatch.setenv(f"KVFERRY_{name}", value)
    caplog.set_level(logging.INFO, "kvferry.local")
    capfd.readouterr()
    with kvferry.local(tiny_model, "--threads=1", kv_blocks=300, kv_checksums=False) as client:
        chat, options = [{"role": "user", "content": "Hi"}], {"max_tokens": 8, "temperature": 0}
        text = client.generate(chat, **options).text
        until(lambda: client.status().workers[1].kv_bytes_received)
        prefill, decode = client.status().workers
        assert (prefill.role, decode.total_blocks, decode.prefill_tokens) == ("prefill", 300, 0)
        with openai.OpenAI(base_url=client.base_url, api_key=client.api_key) as api:
            same = api.chat.completions.create(model=str(tiny_model), messages=chat, **options)
        assert same.choices[0].message.content == text
        stranger = kvferry.Client(client.address, api_key="theirs")
        with stranger, pytest.raises(kvferry.AuthenticationError):
            stranger.generate("x")
        workers = [psutil.Process(each.pid) for each in (prefill, decode)]
        processes = [*workers, workers[0].parent()]
        assert not any(client.api_key in " ".join(each.cmdline()) for each in processes)
    assert all(map(is_gone, processes))
    assert "outcome=ok" in caplog.text
    assert capfd.readouterr() == ("", "")


@pytest.mark.extended
def test_it_ends_with_a_killed_parent_whose_fork_lives_on(tiny_model):
    command = [sys.executable, "-c", FORKS_AND_WAITS, tiny_model]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        fork, worker = map(psutil.Process, json.loads(parent.stdout.readline()))
        cluster = [worker, worker.parent()]
        parent.kill()
    try:
        until(lambda: all(map(is_gone, cluster)))
        assert not is_gone(fork)
    finally:
        os.kill(fork.pid, signal.SIGKILL)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [("./no/such/folder", {}, "no/such/folder"), (None, {"max_modle_len": 9}, "--max-modle-len")],
)
def test_a_failed_start_names_its_cause(tiny_model, model, flags, cause):
    failure = pytest.raises(kvferry.KvferryError, match=f"^the cluster did not start: .*{cause}")
    with failure, kvferry.local(model or tiny_model, **flags):
        pass


def test_it_cannot_be_made_public():
    with pytest.raises(ValueError, match="takes no --host"), kvferry.local("m", host="0.0.0.0"):
        pass


def test_a_list_is_passed_as_serve_reads_one():
    assert _argument("context_buckets", [128, 512]) == "--context-buckets=128,512"
