"""The model in plain torch operations: the reference for the kernels, and the path for GPUs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from kvferry_common.errors import StartupError
from kvferry_engine.backends.base import Backend, Chunk, Limits
from kvferry_engine.kv_layout import PAGE_TOKENS, KvLayout
from kvferry_engine.model.checkpoint import Checkpoint


class TorchBackend(Backend):
    """Keeps the pool on its device, and copies blocks to host memory when they are lent."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        layout: KvLayout,
        memory: memoryview,
        threads: int,
        device: str,
    ) -> None:
        torch.set_num_threads(threads)
        self._config = config = checkpoint.config
        self._block_size = layout.block_size
        self._device = _open_device(device)
        kv_dtype: torch.dtype = getattr(torch, layout.dtype)
        # On most CPUs torch multiplies 16-bit floats several times more slowly than fp32.
        self._dtype = torch.float32 if self._device.type == "cpu" else kv_dtype

        self._embedding = self._upload(checkpoint.embedding())
        self._head = self._embedding if config.tied_embeddings else self._upload(checkpoint.head())
        self._final_norm = self._upload(checkpoint.final_norm())
        self._layers = [self._upload(checkpoint.layer(index)) for index in range(config.layers)]

        blocks = len(memory) // layout.block_bytes
        shape = (blocks, layout.kv_heads, layout.layers, -1, 2, PAGE_TOKENS * layout.head_dim)
        host = torch.frombuffer(memory[: blocks * layout.block_bytes], dtype=kv_dtype)
        self._host_pool = host.view(shape)
        self._pool = self._host_pool
        if self._device.type != "cpu":
            self.limits = Limits(host_pool=False)
            self._pool = torch.zeros_like(self._host_pool, device=self._device)
        # Both are views, indexed [layer, block, page, slot, head, dimension].
        keys = torch.unflatten(self._pool.select(4, 0), -1, (-1, PAGE_TOKENS)).transpose(-1, -2)
        values = torch.unflatten(self._pool.select(4, 1), -1, (PAGE_TOKENS, -1))
        self._keys, self._values = (part.permute(2, 0, 3, 4, 1, 5) for part in (keys, values))

    @torch.inference_mode()
    def step(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        config = self._config
        positions = np.concatenate([np.arange(len(c.tokens)) + c.start for c in chunks])
        rotations = self._upload(config.rotations(positions))[:, None]
        tables = [torch.tensor(chunk.blocks, device=self._device) for chunk in chunks]
        lengths = [len(chunk.tokens) for chunk in chunks]
        written = [
            chunk.blocks[position // self._block_size]
            for chunk in chunks
            for position in range(chunk.start, chunk.start + len(chunk.tokens))
        ]
        page, slot = np.divmod(positions % self._block_size, PAGE_TOKENS)
        slots = tuple(torch.tensor(index, device=self._device) for index in (written, page, slot))

        x = self._embedding[[token for chunk in chunks for token in chunk.tokens]]
        for index, layer in enumerate(self._layers):
            hidden = self._normalize(x, layer.attention_norm)
            queries, keys, values = (
                torch.unflatten(functional.linear(hidden, *linear), -1, (-1, config.head_dim))
                for linear in (layer.query, layer.key, layer.value)
            )
            if config.normalizes_heads:
                queries = self._normalize(queries, layer.query_norm)
                keys = self._normalize(keys, layer.key_norm)
            self._keys[index][slots] = _rotate(keys, rotations).to(self._pool.dtype)
            self._values[index][slots] = values.to(self._pool.dtype)
            rotated = torch.split(_rotate(queries, rotations), lengths)
            by_chunk = zip(rotated, chunks, tables, strict=True)
            attended = [self._attend(index, own, c.start, table) for own, c, table in by_chunk]
            x = x + functional.linear(torch.cat(attended), *layer.output)

            hidden = self._normalize(x, layer.mlp_norm)
            gate = functional.silu(functional.linear(hidden, *layer.gate))
            x = x + functional.linear(gate * functional.linear(hidden, *layer.up), *layer.down)

        ends = zip(np.cumsum(lengths).tolist(), chunks, strict=True)
        last_rows = [row for end, chunk in ends for row in range(end - chunk.logit_rows, end)]
        logits = functional.linear(self._normalize(x[last_rows], self._final_norm), self._head)
        return logits.float().cpu().numpy()

    def adopt(self, blocks: Sequence[int]) -> None:
        if self._pool is not self._host_pool:
            self._pool[list(blocks)] = self._host_pool[list(blocks)].to(self._device)

    def stage(self, blocks: Sequence[int]) -> None:
        if self._pool is not self._host_pool:
            self._host_pool[list(blocks)] = self._pool[list(blocks)].cpu()

    def _attend(
        self, layer: int, queries: torch.Tensor, start: int, table: torch.Tensor
    ) -> torch.Tensor:
        end = start + len(queries)
        keys, values = (
            part[layer][table].flatten(0, 2)[:end].transpose(0, 1).to(self._dtype)
            for part in (self._keys, self._values)
        )
        visible = torch.ones(len(queries), end, dtype=torch.bool, device=self._device).tril(start)
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1), keys, values, attn_mask=visible, enable_gqa=True
        )
        return attended.transpose(0, 1).flatten(1)

    def _normalize(self, x: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
        normalized = functional.rms_norm(x.float(), x.shape[-1:], eps=self._config.epsilon)
        return normalized.to(x.dtype) * gains

    def _upload(self, value: Any) -> Any:
        """An array as a tensor on the device, or a named tuple with each of its arrays so."""
        if isinstance(value, tuple):
            return type(value)(*map(self._upload, value))
        if value is None:
            return None
        return torch.from_numpy(value.astype(np.float32)).to(self._device, self._dtype)


def _rotate(x: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
    (first, second), (cos, sin) = x.chunk(2, -1), rotations.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _open_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(f"--device {name} cannot be used: {reason}") from error
