import pytest

from tests.support.cluster import Cluster


@pytest.fixture(scope="session")
def solo(tiny_model, tmp_path_factory):
    """A lone worker to which nothing happens: what it answers is what every fleet must."""
    with Cluster(tiny_model, tmp_path_factory.mktemp("solo")) as cluster:
        yield cluster.worker("decode")


@pytest.fixture
def cluster(tiny_model, tmp_path):
    with Cluster(tiny_model, tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared_cluster(tiny_model, tmp_path_factory):
    with Cluster(tiny_model, tmp_path_factory.mktemp("shared")) as cluster:
        yield cluster
