from tests.fleet.conftest import cluster, shared_cluster  # noqa: F401
