"""The real vllm-router, from PyPI, in front of real workers."""

import os
import subprocess
import sys

import httpx
import pytest

from tests.routers.exchange import CHAT, COMPLETIONS, kv_moves, new_body, post, texts
from tests.support.cluster import until
from tests.support.ports import unused_port

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def router(pair, tmp_path_factory):
    if not os.environ.get("CI"):
        pytest.importorskip("vllm_router", reason="pip install vllm-router")
    port, log = unused_port(), tmp_path_factory.mktemp("router") / "log"
    command = [sys.executable, "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"]
    command += ["--prefill", pair[0].url, "--decode", pair[1].url, "--policy=round_robin"]
    command += ["--host=127.0.0.1", f"--port={port}", "--worker-startup-check-interval=1"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={unused_port()}"]
    url = f"http://127.0.0.1:{port}"

    def answers():
        assert process.poll() is None, log.read_text()
        try:
            return httpx.get(f"{url}/v1/models", trust_env=False).is_success
        except httpx.TransportError:
            return False

    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as process,
    ):
        try:
            until(answers)
            yield url
        finally:
            process.kill()


@pytest.fixture(scope="module")
def coordinator(shared_cluster, solo):
    return shared_cluster.coordinator([shared_cluster.worker("prefill"), solo])


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize(
    "fields", [{}, {"stream": True}, {"min_tokens": 5}, {"n": 3}, {"temperature": 0}], ids=str
)
def test_the_text_is_the_coordinators_and_kv_moves(router, pair, coordinator, path, fields):
    body = new_body(path, **fields)
    with kv_moves(pair[1], fields.get("n", 1)):
        answer = post(router, path, body)
    assert texts(answer) == texts(post(coordinator.url, path, body))
