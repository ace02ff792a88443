"""The contract on each back end. Those that need a device run with `-m cuda` or `-m neuron`."""

import pytest
import torch
from torch._dynamo.utils import counters

from kvferry_common.model_files import locate_model
from tests.engine.contract import BackendContract
from tests.engine.driving import Model

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
needs_neuron = pytest.mark.skipif(
    not (hasattr(torch, "neuron") and torch.neuron.is_available()),
    reason="there is no Neuron device under native torch-neuronx",
)


class OnOddModel(BackendContract):
    device, dtype = "cpu", "float16"

    @pytest.fixture(scope="class")
    @classmethod
    def model_folder(cls, odd_model):
        return odd_model

    @pytest.fixture(scope="class")
    @classmethod
    def loaded(cls, model_folder):
        return Model(model_folder, cls.backend, device=cls.device, dtype=cls.dtype)


class OnDevice(OnOddModel):
    dtype, peer_backend = "auto", "torch"
    tolerance = 0.25
    """All arithmetic is in bfloat16."""


class Compiled(OnDevice):
    @pytest.fixture(scope="class")
    @classmethod
    def loaded(cls, model_folder, tmp_path_factory):
        """Two graphs of each phase, and no more while the tests run."""
        torch.compiler.reset()
        before = counters["stats"]["unique_graphs"]
        sizes = {"max_model_len": 160, "context_buckets": (32,), "token_buckets": (160,)}
        options = {"device": cls.device, "dtype": cls.dtype, "max_num_seqs": 3, **sizes}
        model = Model(model_folder, "fixed", compile_cache=tmp_path_factory.mktemp("g"), **options)
        assert counters["stats"]["unique_graphs"] - before == 4
        yield model
        assert counters["stats"]["unique_graphs"] - before == 4


class TestKernels(OnOddModel):
    backend, peer_backend = "kernels", "torch"


class TestTorch(OnOddModel):
    backend = "torch"


class TestTorchAsOnADevice(OnDevice):
    backend, device = "torch", "cpu:0"


class TestTransformers(OnOddModel):
    backend = "transformers"


@pytest.mark.extended
class TestTransformersOnGpt2(OnOddModel):
    backend = peer_backend = "transformers"
    dtype = "auto"

    @pytest.fixture(scope="class")
    @classmethod
    def model_folder(cls):
        return locate_model("openai-community/gpt2", None).folder


@pytest.mark.extended
class TestFixed(Compiled):
    device = "cpu:0"


@pytest.mark.cuda
@needs_cuda
class TestTorchOnCuda(OnDevice):
    backend, device = "torch", "cuda"


@pytest.mark.cuda
@needs_cuda
class TestTransformersOnCuda(OnDevice):
    backend, device = "transformers", "cuda"


@pytest.mark.cuda
@needs_cuda
class TestFixedOnCuda(Compiled):
    device = "cuda"


@pytest.mark.neuron
@needs_neuron
class TestFixedOnNeuron(Compiled):
    device = "neuron"
