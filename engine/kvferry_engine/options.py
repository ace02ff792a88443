"""What a user can choose about an engine. None means a default that suits the model and host."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineOptions:
    backend: str = "auto"
    device: str = "cpu"
    dtype: str = "auto"
    threads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 256
    block_size: int = 16
    kv_blocks: int | None = None
