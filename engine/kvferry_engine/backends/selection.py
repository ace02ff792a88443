"""Picks the back end for a model and a device."""

from kvferry_common.errors import StartupError
from kvferry_common.model_files import ModelFiles
from kvferry_engine.backends.llama_loader import KernelsLoader
from kvferry_engine.backends.loader import Loader
from kvferry_engine.options import EngineOptions


def choose_loader(files: ModelFiles, options: EngineOptions) -> Loader:
    suits_kernels = options.device == "cpu" and options.tensor_parallel_size == 1
    match options.backend:
        case "auto" if suits_kernels:
            return KernelsLoader(files, options)
        case "kernels":
            return KernelsLoader(files, options)
        case "auto" | "torch":
            from kvferry_engine.backends.torch.loader import TorchLoader

            return TorchLoader(files, options)
        case other:
            raise StartupError(f"--backend must be auto, kernels or torch, not {other!r}")
