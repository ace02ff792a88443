"""The pool as bytes: what a transport serves and copies, and what a checksum covers."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import xxhash

from kvferry.v1 import kv_pb2
from kvferry_engine.kv_layout import KvLayout
from kvferry_transport.base import Span
from kvferry_transport.selection import Route, Transports


class Source(NamedTuple):
    """How to read another worker's blocks."""

    transport: str
    route: Route


class PoolMemory:
    def __init__(self, transports: Transports, layout: KvLayout) -> None:
        self.block_bytes = layout.block_bytes
        self.endpoints = [
            kv_pb2.Endpoint(transport=name, metadata=metadata, head_count=layout.kv_heads)
            for name, metadata in transports.endpoints.items()
        ]
        self._kv_heads = layout.kv_heads
        self._transports = transports

    @property
    def failure(self) -> str | None:
        """Why a transport has been abandoned. Only a restart brings it back."""
        return self._transports.failure

    def source(self, endpoints: Iterable[kv_pb2.Endpoint]) -> Source:
        """Raises TransportError if no transport reaches them."""
        whole = [e for e in endpoints if (e.first_head, e.head_count) == (0, self._kv_heads)]
        route = self._transports.route({each.transport: each.metadata for each in whole})
        return Source(route.name, route)

    async def read(
        self, source: Source, remote: Sequence[int], local: Sequence[int], timeout_s: float
    ) -> None:
        """Ends as `Transport.read` does. Cancelling it does not stop the copy."""
        size, route = self.block_bytes, source.route
        spans = [Span(0, a * size, b * size, size) for a, b in zip(remote, local, strict=True)]
        await asyncio.wrap_future(route.transport.read(route.endpoint, spans, timeout_s))

    def lend(self, blocks: Sequence[int]) -> None:
        """Lets peers read the blocks, until they have been taken back as often as lent."""
        self._transports.lend(0, self._extents(blocks))

    def take_back(self, blocks: Sequence[int]) -> None:
        self._transports.take_back(0, self._extents(blocks))

    async def checksums(self, blocks: Sequence[int]) -> list[int]:
        return await asyncio.to_thread(lambda: [self._checksum(block) for block in blocks])

    def _extents(self, blocks: Sequence[int]) -> list[range]:
        return [range(each * self.block_bytes, (each + 1) * self.block_bytes) for each in blocks]

    def _checksum(self, block: int) -> int:
        start = block * self.block_bytes
        return xxhash.xxh3_64_intdigest(self._transports.memory[start : start + self.block_bytes])
