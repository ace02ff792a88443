import pytest

from tests.fleet.conftest import shared_cluster, solo  # noqa: F401


@pytest.fixture(scope="module")
def pair(shared_cluster):  # noqa: F811
    return shared_cluster.worker("prefill", "--lease-seconds=4"), shared_cluster.worker("decode")
