import itertools

import pytest

from tests.support.fabrics import KINDS
from tests.support.ports import unused_port
from tests.transport.peer import Peer, start_transport

_seeds = itertools.count()


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    """The transport under test. A module that is about one transport overrides this."""
    return request.param.require()


@pytest.fixture(scope="module")
def peer(kind):
    """Shared by a module's tests, which must leave it running."""
    started = Peer(kind, next(_seeds))
    yield started
    started.kill()


@pytest.fixture
def start_peer(kind):
    peers = []

    def start(**options):
        peers.append(Peer(kind, next(_seeds), **options))
        return peers[-1]

    yield start
    for started in peers:
        started.kill()


@pytest.fixture
def local(kind):
    transport, regions = start_transport(kind)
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
    return unused_port()
