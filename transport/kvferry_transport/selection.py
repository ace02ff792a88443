"""Starts the transports that a worker asked for, and picks one for each peer."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import entry_points
from typing import NamedTuple

from kvferry_transport.base import Transport, TransportError, TransportSettings
from kvferry_transport.region import Region

logger = logging.getLogger("kvferry.transport")

_GROUP = "kvferry.transports"


class Route(NamedTuple):
    name: str
    transport: Transport
    endpoint: bytes


class Transports:
    """A worker's memory and the transports that serve it, best first."""

    def __init__(self, choice: str, size_bytes: int, settings: TransportSettings) -> None:
        """`choice` is "auto" or the name of an entry point. Raises TransportError."""
        self._transports: dict[str, Transport] = {}
        try:
            if choice == "auto":
                region = self._start_auto(size_bytes, settings)
            else:
                region = self._start_first(choice, size_bytes, settings)
        except TransportError:
            self.close()
            raise
        self.memory: memoryview = region.view
        self.endpoints: Mapping[str, bytes] = {
            name: transport.endpoint for name, transport in self._transports.items()
        }

    def route(self, endpoints: Mapping[str, bytes]) -> Route:
        """Returns the best transport that reaches the peer with these endpoints."""
        for name, transport in self._transports.items():
            if name in endpoints and transport.reaches(endpoints[name]):
                return Route(name, transport, endpoints[name])
        raise TransportError(
            f"no transport reaches the peer: it offers {', '.join(endpoints) or 'none'}, "
            f"and this worker has {', '.join(self._transports)}"
        )

    @property
    def failure(self) -> str | None:
        return next((each.failure for each in self._transports.values() if each.failure), None)

    def lend(self, region: int, extents: Sequence[range]) -> None:
        for transport in self._transports.values():
            transport.lend(region, extents)

    def take_back(self, region: int, extents: Sequence[range]) -> None:
        for transport in self._transports.values():
            transport.take_back(region, extents)

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()

    def _start_auto(self, size_bytes: int, settings: TransportSettings) -> Region:
        try:
            region = self._start_first("shm", size_bytes, settings)
        except TransportError as error:
            logger.warning("%s; using zmq alone", error)
            return self._start_first("zmq", size_bytes, settings)
        with _starting("zmq") as kind:
            self._transports["zmq"] = kind([region], settings)
        return region

    def _start_first(self, name: str, size_bytes: int, settings: TransportSettings) -> Region:
        """Starts a transport on a new region of the kind that it needs."""
        with _starting(name) as kind:
            region = Region(size_bytes, shareable=kind.shares_memory)
            self._transports[name] = kind([region], settings)
        return region


@contextlib.contextmanager
def _starting(name: str) -> Iterator[type[Transport]]:
    """Loads a transport, and names it in any failure to start."""
    installed = entry_points(group=_GROUP)
    if name not in installed.names:
        choices = ", ".join(["auto", *sorted(installed.names)])
        raise TransportError(f"there is no transport named {name!r}; choose from {choices}")
    try:
        yield installed[name].load()
    except (TransportError, ImportError, OSError) as error:
        raise TransportError(f"the {name} transport cannot start: {error}") from error
