import pytest

from tests.bench.server import ScriptedServer


@pytest.fixture
def server():
    started = ScriptedServer()
    yield started
    started.close()


@pytest.fixture(params=["http", "grpc"])
def url(request, server):
    return server.urls[request.param]
