import contextlib
import fcntl
import os
import socket
import sys
from types import SimpleNamespace

import pytest

from kvferry_transport import nixl, rdma, region, selection
from kvferry_transport.base import Span, TransportError, TransportSettings
from kvferry_transport.region import DeviceRegion
from kvferry_transport.selection import Transports
from kvferry_transport.zmq import ZmqTransport
from tests.support.fabrics import Kind, with_efa
from tests.transport.waiting import PATIENCE_S

needs_shm = pytest.mark.skipif(sys.platform != "linux", reason="shm needs Linux")


class PigeonTransport(ZmqTransport):
    """Stands in for a third party's."""


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def start(choice, size_bytes=4096, **settings):
            transports = Transports(choice, size_bytes, TransportSettings(**settings))
            stack.callback(transports.close)
            return transports

        yield start


@pytest.fixture
def plug_ins(tmp_path, monkeypatch):
    """Installs a distribution with one transport that works and one that cannot be imported."""
    metadata = tmp_path / "pigeons-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: pigeons\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        f"[kvferry.transports]\npigeon = {__name__}:PigeonTransport\ndodo = extinct:Dodo\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def efa(tmp_path):
    with with_efa(tmp_path):
        yield


@pytest.fixture
def fallbacks(monkeypatch):
    """The transports that the metric has counted as wanted."""
    counted = []
    counter = SimpleNamespace(add=lambda count, labels: counted.extend([labels["wanted"]] * count))
    monkeypatch.setattr(selection, "_fallbacks", counter)
    return counted


def ferry(source, reader):
    """Moves some bytes, and returns the name of the transport that took them."""
    source.memory[:5] = b"hello"
    source.lend(0, [range(5)])
    route = reader.route(source.endpoints)
    route.transport.read(route.endpoint, [Span(0, 0, 10, 5)], PATIENCE_S).result()
    assert reader.memory[10:15] == b"hello"
    return route.name


@needs_shm
@pytest.mark.parametrize(
    ("source", "reader", "expected"),
    [
        ("auto", "auto", "shm"),
        ("auto", "zmq", "zmq"),
        ("zmq", "auto", "zmq"),
        ("shm", "auto", "shm"),
    ],
)
def test_the_best_common_transport_is_used(start, source, reader, expected):
    assert ferry(start(source), start(reader)) == expected


@needs_shm
def test_without_a_common_transport_the_error_names_both_sides(start):
    with pytest.raises(TransportError, match="it offers zmq, and this worker has shm"):
        start("shm").route(start("zmq").endpoints)


@needs_shm
def test_auto_takes_zmq_when_shm_does_not_reach(start):
    elsewhere = start("shm")
    elsewhere.close()
    assert start("auto").route({**elsewhere.endpoints, **start("zmq").endpoints}).name == "zmq"


@needs_shm
def test_condas_python_has_shm_too(start, monkeypatch):
    for module in (os, fcntl):
        for name in dir(module):
            if name.startswith(("memfd_", "MFD_")) or "SEAL" in name:
                monkeypatch.delattr(module, name)
    assert ferry(start("auto"), start("auto")) == "shm"


def test_without_memfd_auto_falls_back_and_says_why(start, monkeypatch, caplog):
    monkeypatch.setattr(region, "_LIBC", object())
    assert ferry(start("auto"), start("auto")) == "zmq"
    assert "no memfd_create, which needs Linux; using zmq in its place" in caplog.text


def test_without_memfd_shm_is_refused(start, monkeypatch):
    monkeypatch.setattr(region, "_LIBC", object())
    with pytest.raises(TransportError, match=r"the shm transport cannot start: .* needs Linux"):
        start("shm")


@pytest.mark.parametrize("choice", ["auto", "zmq"])
def test_a_busy_port_is_one_line(start, choice):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with pytest.raises(TransportError) as raised:
            start(choice, port=port)
    assert str(raised.value) == (
        "the zmq transport cannot start: "
        f"cannot listen for KV reads on 127.0.0.1:{port}: Address already in use"
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"port": 65536}, "a port is from"), ({"advertise_host": "a b"}, "cannot advertise")],
)
def test_impossible_settings_are_refused(start, settings, message):
    with pytest.raises(TransportError, match=message):
        start("zmq", **settings)


def test_an_unknown_name_lists_the_choices(start):
    with pytest.raises(TransportError, match=r"named 'tcp'; choose from auto, .*shm, zmq"):
        start("tcp")


@pytest.mark.usefixtures("plug_ins")
def test_a_plug_in_is_found_by_its_entry_point(start):
    assert ferry(start("pigeon"), start("pigeon")) == "pigeon"


@pytest.mark.usefixtures("plug_ins")
def test_a_plug_in_that_cannot_load_is_named(start):
    with pytest.raises(TransportError, match="the dodo transport cannot start: No module named"):
        start("dodo")


def test_without_rdma_auto_leaves_nixl_alone(start, tmp_path, monkeypatch, fallbacks, caplog):
    monkeypatch.setattr(rdma, "DEVICES", tmp_path)
    assert "nixl" not in start("auto").endpoints
    assert "nixl" not in fallbacks
    assert "nixl" not in caplog.text


@pytest.mark.usefixtures("efa")
def test_with_efa_auto_says_why_it_does_without_nixl(start, monkeypatch, fallbacks, caplog):
    monkeypatch.setenv("FI_PROVIDER", "efa,tcp")
    assert "nixl" not in start("auto").endpoints
    assert fallbacks.count("nixl") == 1
    assert "must be just one of efa, cxi or tcp, not 'efa,tcp'; using zmq" in caplog.text


@needs_shm
@pytest.mark.usefixtures("efa")
def test_with_efa_the_pool_is_anonymous_memory_unless_nixl_is_ruled_out(start, monkeypatch):
    def agent(regions, _):
        files.extend(each.fd for each in regions)
        raise TransportError("this EFA is make-believe")

    files = []
    monkeypatch.setattr(nixl, "Agent", agent)
    assert (list(start("auto").endpoints), files) == (["zmq"], [None])
    assert list(start("auto", encrypt=True).endpoints) == ["shm", "zmq"]


@pytest.mark.usefixtures("efa")
@pytest.mark.parametrize(("given", "used"), [(None, "0"), ("1", "1")])
def test_efa_copies_through_shared_memory_only_if_the_user_says_so(given, used):
    os.environ.update({"FI_EFA_ENABLE_SHM_TRANSFER": given} if given else {})
    selection.prepare_transports("auto", TransportSettings())
    assert os.environ["FI_EFA_ENABLE_SHM_TRANSFER"] == used


@pytest.mark.extended
@pytest.mark.usefixtures("efa")
def test_auto_prefers_nixl_to_zmq_and_counts_each_fallback(start, fallbacks, caplog, free_port):
    Kind("nixl", "UCX").require()
    reader, source = (
        start("auto", nixl_backend="UCX"),
        start("auto", nixl_backend="UCX", port=free_port),
    )
    assert ferry(source, reader) == "shm"
    del source.endpoints["shm"]  # As on another host.
    reader.memory[10:15] = b"....."
    assert ferry(source, reader) == "nixl"
    assert not fallbacks

    plain = start("zmq")
    assert ferry(plain, reader) == ferry(plain, reader) == "zmq"
    assert caplog.text.count("nixl cannot be used: the peer does not offer it; using zmq") == 1
    reader.route(source.endpoints).transport._driver.failure = "it is stuck"
    assert ferry(source, reader) == "zmq"
    assert reader.failure == "it is stuck"
    assert fallbacks == ["nixl"] * 3


@pytest.mark.usefixtures("efa")
def test_a_worker_that_encrypts_starts_nothing_that_does_not(start, caplog):
    assert set(start("auto", encrypt=True).endpoints) <= {"shm", "zmq"}
    assert "it does not encrypt" in caplog.text
    with pytest.raises(TransportError, match="it does not encrypt, and --encrypt-kv is set"):
        start("nixl", encrypt=True)


def test_a_worker_that_encrypts_names_a_peer_that_does_not(start):
    with pytest.raises(TransportError, match="zmq: this worker has --encrypt-kv and the peer does"):
        start("zmq", encrypt=True).route(start("zmq").endpoints)
    assert ferry(start("zmq", encrypt=True), start("zmq")) == "zmq"


def test_only_some_transports_reach_a_device(start):
    with pytest.raises(TransportError, match="cannot reach a device's memory"):
        start("zmq", [DeviceRegion(4096, 4096, 0)], nixl_memory="VRAM")
