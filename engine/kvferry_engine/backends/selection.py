"""Picks the back end for a model and a device."""

from kvferry_common.errors import StartupError
from kvferry_common.model_files import ModelFiles
from kvferry_engine.backends.llama_loader import LlamaLoader
from kvferry_engine.backends.loader import Loader
from kvferry_engine.options import EngineOptions


def choose_loader(files: ModelFiles, options: EngineOptions) -> Loader:
    on_cpu = options.device == "cpu"
    match options.backend:
        case "auto" | "kernels" if on_cpu:
            return LlamaLoader(files, options, "kernels")
        case "kernels":
            raise StartupError(f"--backend kernels needs --device cpu, not {options.device!r}")
        case "auto" | "torch":
            return LlamaLoader(files, options, "torch")
        case other:
            raise StartupError(f"--backend must be auto, kernels or torch, not {other!r}")
