import contextlib

import pytest

from tests.deploy.control_plane import ControlPlane
from tests.deploy.private_network import private_network


@pytest.fixture(scope="module")
def network():
    with private_network() as network:
        yield network


@pytest.fixture(scope="module")
def plane(network, tmp_path_factory):
    with contextlib.closing(ControlPlane(tmp_path_factory.mktemp("kubernetes"))) as plane:
        plane.start()
        yield plane
