"""Reads from one peer by copying out of its mapped regions."""

import math
import mmap
import os
import select
import socket
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvferry_transport.base import TransportError
from kvferry_transport.doorbell import Doorbell
from kvferry_transport.reader import Link, Read
from kvferry_transport.region import Region
from kvferry_transport.shm.protocol import MAX_REGIONS, PONG, Endpoint, open_socket
from kvferry_transport.spans import fits

_LOST = "lost the connection to the peer"


class ShmLink(Link):
    """A mapping stays readable when its owner freezes, so a read also needs a pong to succeed.

    The ping goes out before the copy, which hides the round trip.
    """

    def __init__(self, regions: Sequence[Region], endpoint: bytes, doorbell: Doorbell) -> None:
        peer = Endpoint.parse(endpoint)
        if peer is None:
            raise TransportError("the peer's shm endpoint is malformed")
        self._token = peer.token
        self._doorbell = doorbell
        # An array releases the GIL while it copies, which a memoryview does not.
        self._local = [np.frombuffer(region.view, np.uint8) for region in regions]
        self._remote: list[NDArray[np.uint8]] = []
        self._queued: deque[Read] = deque()
        self._copied: Read | None = None
        self._awaits_pong = False
        self._socket = _connect(peer.address)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self._poller.register(doorbell, select.POLLIN)

    def add(self, read: Read) -> None:
        self._queued.append(read)

    def advance(self, wait_s: float | None) -> bool:
        while self._queued and self._queued[0].future.done():
            self._queued.popleft()
        if self._queued and not self._awaits_pong:
            self._ping()
            if self._remote:
                self._copy(self._queued.popleft())
                wait_s = 0  # The copy took time, so the deadlines are due for another look.

        ready = dict(self._poller.poll(None if wait_s is None else math.ceil(wait_s * 1000)))
        if self._doorbell.fileno() in ready:
            self._doorbell.clear()
        if self._socket.fileno() not in ready:
            return False
        self._take_pong()
        if self._copied and not self._copied.future.done():
            self._copied.future.set_result(None)
        self._copied = None
        return True

    def close(self) -> None:
        self._socket.close()
        self._remote.clear()  # This unmaps them, even if a traceback keeps the link alive.

    def _ping(self) -> None:
        try:
            self._socket.send(self._token)
        except OSError as error:
            raise TransportError(_LOST) from error
        self._awaits_pong = True

    def _take_pong(self) -> None:
        try:
            pong, fds, flags, _ = socket.recv_fds(self._socket, len(PONG), MAX_REGIONS)
        except OSError as error:
            raise TransportError(_LOST) from error
        try:
            if pong != PONG:
                raise TransportError(_LOST)
            if flags & socket.MSG_CTRUNC or not (fds or self._remote):
                raise TransportError("the system did not pass the peer's memory to this process")
            self._remote += map(_map_read_only, fds)
        finally:
            for fd in fds:
                os.close(fd)
        self._awaits_pong = False

    def _copy(self, read: Read) -> None:
        sizes = [len(region) for region in self._remote]
        if not all(fits(sizes, region, at, length) for region, at, _, length in read.spans):
            read.future.set_exception(TransportError("a span is outside the peer's memory"))
            return
        for region, source, target, length in read.spans:
            self._local[region][target : target + length] = self._remote[region][source:][:length]
        self._copied = read


def _connect(address: str) -> socket.socket:
    connection = open_socket()
    try:
        connection.connect(address)
    except OSError as error:
        connection.close()
        raise TransportError(f"cannot connect to the peer: {error.strerror}") from error
    return connection


def _map_read_only(fd: int) -> NDArray[np.uint8]:
    return np.frombuffer(mmap.mmap(fd, 0, access=mmap.ACCESS_READ), np.uint8)
