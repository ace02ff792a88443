"""The interface that every transport implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from kvferry_transport.region import Region


class TransportError(Exception):
    """A transport cannot start, or a read failed. The message names the cause."""


@dataclass(frozen=True)
class TransportSettings:
    host: str = "127.0.0.1"
    """The interface to listen on."""
    port: int = 0
    """0 takes a free one."""
    advertise_host: str = "127.0.0.1"
    """The name by which peers reach this host."""


class Span(NamedTuple):
    """Bytes to copy from a peer's region into the local region with the same index."""

    region: int
    remote_offset: int
    local_offset: int
    length: int


class Transport(ABC):
    """Lets peers read this process's regions, and reads theirs.

    It does not know whether bytes are current: leases see to that. No method waits for a peer,
    so all but the constructor and `close` may be called on an event loop.
    """

    shares_memory: ClassVar[bool] = False
    """Whether the regions must be created as shareable."""

    @abstractmethod
    def __init__(self, regions: Sequence[Region], settings: TransportSettings) -> None:
        """Registers the regions and starts serving them, or raises TransportError."""

    @property
    @abstractmethod
    def endpoint(self) -> bytes:
        """What a peer needs to read from here. It is never valid for a later process."""

    @abstractmethod
    def reaches(self, endpoint: bytes) -> bool:
        """Whether this kind of transport can work between here and there."""

    @abstractmethod
    def read(self, endpoint: bytes, spans: Sequence[Span], timeout_s: float) -> Future[None]:
        """Starts copying. The future fails with TransportError, and cannot be cancelled.

        Once it is done, either way, the read is quiet: it will never touch local memory again.
        It fails when the peer has sent nothing for `timeout_s`. A slow or dead peer does not
        delay reads from others.
        """

    @abstractmethod
    def close(self) -> None:
        """Stops serving and fails the reads that are still open."""
