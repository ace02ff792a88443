"""Loads our own model for torch."""

import torch

from kvferry_common.model_files import ModelFiles
from kvferry_engine.backends.base import Backend
from kvferry_engine.backends.llama_loader import LlamaLoader
from kvferry_engine.backends.loader import Shard
from kvferry_engine.backends.torch.device import Device
from kvferry_engine.backends.torch.eager import EagerBackend
from kvferry_engine.backends.torch.llama import Llama
from kvferry_engine.backends.torch.pool import Pool
from kvferry_engine.kv_layout import KvLayout
from kvferry_engine.options import EngineOptions


class TorchLoader(LlamaLoader):
    def __init__(self, files: ModelFiles, options: EngineOptions) -> None:
        super().__init__(files, options)
        self._device = Device(options.device)

    def load(self, layout: KvLayout, memory: memoryview, threads: int, shard: Shard) -> Backend:
        # More threads would compete with other workers, and stay where they were started.
        torch.set_num_threads(1)
        device = self._device
        model = Llama(self._checkpoint, device, device.compute_dtype(layout.dtype), shard)
        return EagerBackend(model, device, Pool(device, layout, memory), threads)
