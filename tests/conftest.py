import gc
import os
from pathlib import Path

import pytest

from tests.support import fork_server
from tests.support.cluster import Cluster
from tests.support.models import write_tiny_model

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Hundreds of processes are started, and each would compile the source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Triton reads this once, and torch may import it at any time.
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("TRITON_INTERPRET", "1")

_LONGEST_FOLDERS = ("fleet", "topology", "deploy", "ui", "releases", "simulation", "certify")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """It imports torch and its like, whose millions of objects no collection need walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Those go first, or one process would still be in a long file when the others have ended."""
    items.sort(key=lambda item: item.path.parent.name not in _LONGEST_FOLDERS)


@pytest.fixture(scope="session", autouse=True)
def _forked_servers():
    fork_server.allow()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_twin(tmp_path_factory):
    """The same as `tiny_model` in all but its weights."""
    return write_tiny_model(tmp_path_factory.mktemp("twin"), seed=1)


@pytest.fixture(scope="session")
def solo(tiny_model, tmp_path_factory):
    """A lone worker to which nothing happens: what it answers is what every fleet must."""
    with Cluster(tiny_model, tmp_path_factory.mktemp("solo")) as cluster:
        yield cluster.worker("decode", "--speculate=off")


@pytest.fixture
def cluster(tiny_model, tmp_path):
    with Cluster(tiny_model, tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared_cluster(tiny_model, tmp_path_factory):
    with Cluster(tiny_model, tmp_path_factory.mktemp("shared")) as cluster:
        yield cluster
