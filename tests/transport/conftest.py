import itertools
import socket
import sys

import pytest

from kvferry_transport.base import TransportSettings
from tests.transport.peer import Peer, start_transport

_seeds = itertools.count()


@pytest.fixture(scope="module", params=["zmq", "shm"])
def name(request):
    """The transport under test. A module that is about one transport overrides this."""
    if request.param == "shm" and sys.platform != "linux":
        pytest.skip("shm needs Linux")
    return request.param


@pytest.fixture(scope="module")
def peer(name):
    """Shared by a module's tests, which must leave it running."""
    started = Peer(name, next(_seeds))
    yield started
    started.kill()


@pytest.fixture
def start_peer(name):
    peers = []

    def start(**options):
        peers.append(Peer(name, next(_seeds), **options))
        return peers[-1]

    yield start
    for started in peers:
        started.kill()


@pytest.fixture
def local(name):
    transport, regions = start_transport(name, TransportSettings())
    yield transport, regions
    transport.close()


@pytest.fixture
def transport(local):
    return local[0]


@pytest.fixture
def memory(local):
    """The first local region."""
    return local[1][0].view


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
