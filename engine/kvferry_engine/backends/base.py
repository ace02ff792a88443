"""The interface between the engine and whatever runs the model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Limits:
    """What a back end cannot do. The scheduler obeys."""

    mixed_batches: bool = True
    """Whether one step may both prefill and decode."""
    chunked_prefill: bool = True
    prefills_per_step: int | None = None
    prefix_reuse: bool = True
    """Whether a prefill may start after position 0, on cached KV."""
    reserved_blocks: int = 0
    """Blocks, from 0 up, that the back end keeps for itself."""


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. The KV of all earlier ones is in its blocks."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    needs_logits: bool


class Backend(ABC):
    """A model over a pool of KV blocks.

    Between steps, the host memory that it was given holds every block in the layout of
    `kv_layout`, and that is where transports read and write them.
    """

    limits = Limits()

    @abstractmethod
    def step(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        """Stores the chunks' KV, and returns logits for the last token of each that needs them.

        The result is valid until the next step. Steps come from one thread.
        """

    @abstractmethod
    def adopt(self, blocks: Sequence[int]) -> None:
        """Takes note, between steps, that a transport has written these blocks to host memory."""
