"""Joins the serving side and the reading side."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from kvferry_transport.base import Span, Transport, TransportSettings
from kvferry_transport.reader import Reader
from kvferry_transport.region import Region
from kvferry_transport.shm.link import ShmLink
from kvferry_transport.shm.protocol import Endpoint, open_socket
from kvferry_transport.shm.server import Server


class ShmTransport(Transport):
    shares_memory = True
    confidential = True

    def __init__(self, regions: Sequence[Region], settings: TransportSettings) -> None:
        self._server = Server(regions)
        self._reader = Reader(regions, partial(ShmLink, regions))

    @property
    def endpoint(self) -> bytes:
        return self._server.endpoint.pack()

    def reaches(self, endpoint: bytes) -> bool:
        """Tries the socket, since a host name or boot id cannot tell one container from another.

        The kernel alone answers a Unix connect, so this does not wait for the peer.
        """
        peer = Endpoint.parse(endpoint)
        if peer is None:
            return False
        try:
            with open_socket() as probe:
                probe.connect(peer.address)
        except OSError:
            return False
        return True

    def read(self, endpoint: bytes, spans: Sequence[Span], timeout_s: float) -> Future[None]:
        return self._reader.read(endpoint, spans, timeout_s)

    def close(self) -> None:
        self._reader.close()
        self._server.close()
