"""Joins the serving side and the reading side."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

import zmq

from kvferry_transport.base import Span, Transport, TransportError, TransportSettings
from kvferry_transport.reader import Reader
from kvferry_transport.region import Region
from kvferry_transport.zmq.frames import Endpoint
from kvferry_transport.zmq.link import ZmqLink
from kvferry_transport.zmq.server import Server


class ZmqTransport(Transport):
    def __init__(self, regions: Sequence[Region], settings: TransportSettings) -> None:
        self._context = zmq.Context()
        try:
            self._server = Server(self._context, regions, settings.host, settings.port)
        except TransportError:
            self._context.destroy()
            raise
        self._reader = Reader(regions, partial(ZmqLink, self._context, regions))
        host = settings.advertise_host
        self._endpoint = Endpoint(self._server.token, host, self._server.port).pack()
        if Endpoint.parse(self._endpoint) is None:
            self.close()
            raise TransportError(f"cannot advertise {host!r}: it is not a host name or address")

    @property
    def endpoint(self) -> bytes:
        return self._endpoint

    def reaches(self, endpoint: bytes) -> bool:
        return Endpoint.parse(endpoint) is not None

    def read(self, endpoint: bytes, spans: Sequence[Span], timeout_s: float) -> Future[None]:
        return self._reader.read(endpoint, spans, timeout_s)

    def close(self) -> None:
        self._reader.close()
        self._context.term()
        self._server.join()
