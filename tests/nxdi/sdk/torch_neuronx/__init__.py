"""The few calls of torch-neuronx that go with the stand-in for NxDI.

STAND_IN_USED_BYTES is how much of a core's memory is taken before anything is loaded.
"""

import os

import torch
from neuronx_distributed_inference import has_fault, require

from torch_neuronx.utils import get_platform_target

_BANK_GIB = {"inf2": 16, "trn1": 16, "trn2": 24}


class Runtime:
    is_started = False
    """Once it is, this process holds its cores for good."""

    def initialize(self):
        if has_fault("cores_taken") or not os.environ.get("STAND_IN_CHIP", "trn2"):
            raise RuntimeError("The PyTorch Neuron Runtime could not be initialized.\nSee above.")
        told = {"NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES"} & os.environ.keys()
        require(told, "its cores to be set before it starts, or it takes them all")
        print("INFO NRT:nrt_init 1 2", end="")
        Runtime.is_started = True

    def get_vnc_memory_stats(self):
        """Bytes used and bytes free, of a bank that at LNC 1 two of a Trn2's cores share."""
        if not Runtime.is_started or has_fault("no_memory_stats"):
            return -1, -1
        used = int(os.environ.get("STAND_IN_USED_BYTES", 70 << 20))
        return used, (_BANK_GIB.get(get_platform_target(), 36) << 30) - used


torch.classes.neuron.Runtime = Runtime
