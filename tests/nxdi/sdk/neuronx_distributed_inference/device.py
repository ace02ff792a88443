"""Tensors that live on a core, and the runtime that claims cores and joins hosts."""

import os
from datetime import timedelta

import torch
from torch import distributed

from neuronx_distributed_inference import has_fault, require


class DeviceTensor:
    """Allows only what NxDI itself does with one."""

    def __init__(self, data):
        self._data = data
        self.shape, self.dtype = data.shape, data.dtype

    def __getitem__(self, index):
        if has_fault("no_slices"):
            raise RuntimeError("Could not run 'aten::slice' on the 'PrivateUse1' backend")
        require(isinstance(index, slice) and index.step is None, "consecutive blocks")
        require(0 <= index.start < index.stop <= len(self._data), "blocks that exist")
        if has_fault("offsets_ignored"):
            return DeviceTensor(self._data[: index.stop - index.start])
        part = self._data[index]
        return DeviceTensor(part.clone() if has_fault("slices_are_copies") else part)

    def cpu(self):
        return self._data.clone()

    def copy_(self, source):
        require((source.shape, source.dtype) == (self.shape, self.dtype), "a source of its shape")
        require(source.is_contiguous(), "a contiguous source")
        self._data.copy_(source)


def claim_cores(count):
    if has_fault("cores_taken"):
        raise RuntimeError("The PyTorch Neuron Runtime could not be initialized.\nSee its logs.")
    first, _, last = os.environ.get("NEURON_RT_VISIBLE_CORES", "").partition("-")
    claimed = int(last or first) - int(first) + 1 if first else os.getenv("NEURON_RT_NUM_CORES", 64)
    require(int(claimed) == count, f"{count} cores, with none left idle")


def join_hosts(config):
    """Returns a function that sums a tensor over all hosts."""
    hosts = config.tp_degree // config.local_ranks_size
    if hosts == 1:
        return lambda tensor: tensor
    require(os.environ.get("FI_PROVIDER") == "efa", "EFA between hosts")
    address, _, port = os.environ["NEURON_RT_ROOT_COMM_ID"].rpartition(":")
    host, limit = config.start_rank_id // config.local_ranks_size, timedelta(seconds=120)
    store = distributed.TCPStore(address, int(port), hosts, is_master=host == 0, timeout=limit)
    options = distributed.ProcessGroupGloo._Options()
    options._devices = [distributed.ProcessGroupGloo.create_device(hostname=address)]
    options._timeout = limit
    group = distributed.ProcessGroupGloo(store, host, hosts, options)

    def total(tensor: torch.Tensor):
        group.allreduce([tensor]).wait()
        return tensor

    return total
