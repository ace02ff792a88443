"""The pool as bytes: what a transport copies, and what a checksum covers."""

import asyncio
from collections.abc import Sequence

import xxhash

from kvferry_transport.base import Span


class PoolMemory:
    def __init__(self, memory: memoryview, block_bytes: int) -> None:
        self.block_bytes = block_bytes
        self._memory = memory

    def spans(self, remote_blocks: Sequence[int], local_blocks: Sequence[int]) -> list[Span]:
        size = self.block_bytes
        pairs = zip(remote_blocks, local_blocks, strict=True)
        return [Span(0, remote * size, local * size, size) for remote, local in pairs]

    async def checksums(self, blocks: Sequence[int]) -> list[int]:
        return await asyncio.to_thread(lambda: [self._checksum(block) for block in blocks])

    def _checksum(self, block: int) -> int:
        start = block * self.block_bytes
        digest = xxhash.xxh3_64()
        digest.update(self._memory[start : start + self.block_bytes])
        return digest.intdigest()
