"""Reads tensors from safetensors files, sharded or not."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (it teaches numpy, and so safetensors, bfloat16)
import numpy as np
import safetensors
import xxhash
from numpy.typing import NDArray

from kvferry_common.errors import StartupError
from kvferry_common.model_files import ModelFiles
from kvferry_engine.model.config import ModelConfig

_INDEX = "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"
_DTYPE_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}

Tensor = NDArray[Any]


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Layer(NamedTuple):
    attention_norm: Tensor
    query: Linear
    key: Linear
    value: Linear
    query_norm: Tensor | None
    key_norm: Tensor | None
    output: Linear
    mlp_norm: Tensor
    gate: Linear
    up: Linear
    down: Linear


class Checkpoint:
    """A model's tensors, read one at a time so that loading needs little spare memory."""

    def __init__(self, files: ModelFiles, config: ModelConfig) -> None:
        self.config = config
        self._folder = files.folder
        self._paths: dict[str, Path] = {}
        self._digests: dict[str, str] = {}
        matrix_dtypes = set()
        for path in _shards(files):
            with _open(path) as shard:
                for name in shard.keys():  # noqa: SIM118 (it is no dict)
                    self._paths[name] = path
                    if len(shard.get_slice(name).get_shape()) == 2:
                        matrix_dtypes.add(shard.get_slice(name).get_dtype())
        if unknown := matrix_dtypes - _DTYPE_NAMES.keys():
            raise StartupError(
                f"weights of type {', '.join(sorted(unknown))} are not supported: "
                f"they must be {', '.join(_DTYPE_NAMES)}"
            )
        self.dtype = _DTYPE_NAMES[matrix_dtypes.pop()] if len(matrix_dtypes) == 1 else "float32"
        """The narrowest type that holds every matrix exactly."""

    def embedding(self) -> Tensor:
        return self._read("model.embed_tokens.weight", self.config.vocab_size, self.config.hidden)

    def head(self) -> Tensor:
        """Only a model without tied embeddings has one."""
        return self._read("lm_head.weight", self.config.vocab_size, self.config.hidden)

    def final_norm(self) -> Tensor:
        return self._read("model.norm.weight", self.config.hidden)

    def layer(self, index: int) -> Layer:
        config, prefix = self.config, f"model.layers.{index}"
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            bias = f"{prefix}.{name}.bias"
            return Linear(
                self._read(f"{prefix}.{name}.weight", outputs, inputs),
                self._read(bias, outputs) if bias in self._paths else None,
            )

        def head_norm(name: str) -> Tensor | None:
            if not config.normalizes_heads:
                return None
            return self._read(f"{prefix}.self_attn.{name}.weight", config.head_dim)

        return Layer(
            attention_norm=self._read(f"{prefix}.input_layernorm.weight", config.hidden),
            query=linear("self_attn.q_proj", queries, config.hidden),
            key=linear("self_attn.k_proj", keys, config.hidden),
            value=linear("self_attn.v_proj", keys, config.hidden),
            query_norm=head_norm("q_norm"),
            key_norm=head_norm("k_norm"),
            output=linear("self_attn.o_proj", config.hidden, queries),
            mlp_norm=self._read(f"{prefix}.post_attention_layernorm.weight", config.hidden),
            gate=linear("mlp.gate_proj", config.intermediate, config.hidden),
            up=linear("mlp.up_proj", config.intermediate, config.hidden),
            down=linear("mlp.down_proj", config.hidden, config.intermediate),
        )

    def digest(self) -> str:
        """Of the configuration and every tensor read so far, however the files are sharded."""
        return xxhash.xxh3_64_hexdigest(repr((self.config, sorted(self._digests.items()))).encode())

    def _read(self, name: str, *shape: int) -> Tensor:
        if name not in self._paths:
            raise StartupError(f"the weights in {self._folder} have no tensor {name}")
        # Opened for each tensor, since an open file keeps all that was read of it resident.
        with _open(self._paths[name]) as shard:
            if (dtype := shard.get_slice(name).get_dtype()) not in _DTYPE_NAMES:
                raise StartupError(f"{name} has type {dtype}, which is not supported")
            tensor: Tensor = shard.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(f"{name} has shape {tensor.shape}, but config.json implies {shape}")
        self._digests[name] = xxhash.xxh3_64_hexdigest(tensor.view(np.uint8).data)
        return tensor


def _shards(files: ModelFiles) -> list[Path]:
    if (files.folder / "model.safetensors").exists() or not (files.folder / _INDEX).exists():
        return [files.require("model.safetensors")]
    weight_map = files.read_json(_INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise StartupError(f"{files.folder / _INDEX} has no weight_map")
    return [files.require(name) for name in sorted(set(map(str, weight_map.values())))]


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise StartupError(f"{path} is only a Git LFS pointer: run `git lfs pull` there")
        with safetensors.safe_open(path, framework="numpy") as shard:
            yield shard
    except (OSError, safetensors.SafetensorError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
