"""Seeded malformed messages on real sockets: each fails its own read at most."""

import contextlib
import socket
import tempfile
from random import Random

import pytest
import zmq

from kvferry_transport.base import Span, TransportError
from kvferry_transport.shm import ShmEndpoint
from kvferry_transport.zmq.frames import Status, ZmqEndpoint, ZmqReply, ZmqRequest
from tests.support.fabrics import Kind
from tests.transport.peer import start_transport
from tests.transport.waiting import PATIENCE_S

SPANS = [Span(0, 0, 8, 8)]
KV = b"some KV!"


@contextlib.contextmanager
def started(name):
    transport, regions = start_transport(Kind(name))
    with contextlib.closing(transport):
        yield transport, regions[0].view


@contextlib.contextmanager
def zmq_socket(kind):
    with zmq.Context() as context, context.socket(kind) as opened:
        opened.linger, opened.rcvtimeo = 0, int(1000 * PATIENCE_S)
        yield opened


def damaged(rng, frame):
    at = rng.randrange(len(frame) + 1)
    return frame[:at] + rng.randbytes(rng.randrange(3)) + frame[at + rng.randrange(3) :]


def test_a_zmq_source_answers_what_is_a_request_and_passes_over_the_rest():
    rng = Random(0)
    with started("zmq") as (source, memory), zmq_socket(zmq.DEALER) as reader:
        memory[:8] = KV
        endpoint = ZmqEndpoint.parse(source.endpoint)
        reader.connect(f"tcp://127.0.0.1:{endpoint.port}")
        sound = ZmqRequest(endpoint.token, 1, [(0, 0, 8)]).pack()
        for _ in range(200):
            frame = damaged(rng, sound)
            reader.send_multipart([frame, *[sound] * rng.randrange(3)])
            if request := ZmqRequest.parse(frame):
                header, *extents = reader.recv_multipart()
                serial, status = ZmqReply.parse(header)
                assert (serial, bool(extents)) == (request.serial, status is Status.OK)
                assert (status is Status.WRONG_TOKEN) == (request.token != endpoint.token)
            reader.send(sound)
            assert reader.recv_multipart() == [ZmqReply(1, Status.OK).pack(), KV]


def test_a_damaged_zmq_reply_writes_only_within_its_span():
    rng, outcomes = Random(0), set()
    with started("zmq") as (reader, memory), zmq_socket(zmq.ROUTER) as source:
        port = source.bind_to_random_port("tcp://127.0.0.1")
        for _ in range(100):
            read = reader.read(ZmqEndpoint(bytes(16), "127.0.0.1", port).pack(), SPANS, PATIENCE_S)
            peer, request = source.recv_multipart()
            header = ZmqReply(ZmqRequest.parse(request).serial, Status.OK).pack()
            broken = rng.choice([[damaged(rng, header), KV], [header, damaged(rng, KV)], [header]])
            source.send_multipart([peer, *broken, *[bytes(99)] * rng.randrange(2)])
            source.send_multipart([peer, header, KV])  # For a reader that passed over that one.
            outcomes.add(type(read.exception(PATIENCE_S)))
            assert memory[:8] == memory[16:24] == bytes(8)
    assert outcomes == {type(None), TransportError}


def test_a_shm_source_gives_its_memory_only_for_the_token():
    rng = Random(0)
    with started("shm") as (source, memory), started("shm") as (reader, copy):
        endpoint = ShmEndpoint.parse(source.endpoint)
        pings = (damaged(rng, endpoint.token) for _ in range(100))
        for ping in (each for each in pings if not each.startswith(endpoint.token)):
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger:
                stranger.connect(endpoint.address)
                stranger.send(ping)
                assert socket.recv_fds(stranger, 8, 8)[:2] == (b"", [])
        memory[:8] = KV
        reader.read(source.endpoint, SPANS, PATIENCE_S).result()
        assert copy[8:16] == KV


@pytest.mark.parametrize("pong", [b"\0", b"\1", b"\1\1"])
@pytest.mark.parametrize("size_bytes", [None, 0, 4], ids=["no memory", "empty", "too small"])
def test_a_malformed_shm_pong_fails_the_read(pong, size_bytes):
    endpoint = ShmEndpoint.generate()
    with (
        started("shm") as (reader, memory),
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
        tempfile.TemporaryFile() as region,
    ):
        region.truncate(size_bytes)
        listener.bind(endpoint.address)
        listener.listen()
        read = reader.read(endpoint.pack(), SPANS, PATIENCE_S)
        with listener.accept()[0] as connection:
            connection.recv(16)
            socket.send_fds(connection, [pong], [] if size_bytes is None else [region.fileno()])
            assert isinstance(read.exception(PATIENCE_S), TransportError)
        assert memory[:24] == bytes(24)
