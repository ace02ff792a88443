"""Our model in eager torch: the reference for the kernels, and the path for GPUs."""

from collections.abc import Sequence

import numpy as np
import torch

from kvferry_engine.backends.base import Backend, Chunk
from kvferry_engine.backends.loader import Shard
from kvferry_engine.backends.torch.attention import PagedAttention
from kvferry_engine.backends.torch.device import Device
from kvferry_engine.backends.torch.llama import Llama
from kvferry_engine.backends.torch.pool import Pool
from kvferry_engine.backends.torch.pooled import PooledBackend


class EagerBackend(PooledBackend):
    def __init__(self, model: Llama, device: Device, pool: Pool, threads: int) -> None:
        super().__init__(device, pool, threads)
        self._model = model

    def second_stream(self, threads: int, shard: Shard) -> Backend:
        return EagerBackend(self._model.with_group(shard), self._device, self._pool, threads)

    def _logits(self, chunks: Sequence[Chunk]) -> torch.Tensor:
        attention = PagedAttention(self._pool, self._device, chunks)
        tokens = self._device.upload(np.concatenate([chunk.tokens for chunk in chunks]))
        rotations = self._device.upload(self._model.config.rotations(attention.positions))
        return self._model.logits(tokens, rotations, attention.logit_rows, attention)
