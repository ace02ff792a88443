import pytest

from tests.fleet.conftest import cluster, shared_cluster  # noqa: F401
from tests.support.models import load_reference


@pytest.fixture(scope="session")
def reference(tiny_model):
    return load_reference(tiny_model)
