"""What the back ends that run our own code for the Llama family load alike."""

from kvferry_common.errors import StartupError
from kvferry_common.model_files import ModelFiles
from kvferry_engine.backends.base import Backend
from kvferry_engine.backends.loader import Loader, ModelShape, Shard
from kvferry_engine.kv_layout import DTYPES, KvLayout
from kvferry_engine.model.checkpoint import Checkpoint
from kvferry_engine.model.config import read_config
from kvferry_engine.options import EngineOptions
from kvferry_engine.resources import usable_memory_bytes

_DEFAULT_POOL_BYTES = 1 << 30


class LlamaLoader(Loader):
    def __init__(self, files: ModelFiles, options: EngineOptions) -> None:
        self._options = options
        self._context = files.context_length(options.max_model_len)
        config = read_config(files, self._context)
        self._checkpoint = Checkpoint(files, config)
        self.shape = ModelShape(
            config.layers, config.heads, config.kv_heads, config.head_dim, config.vocab_size
        )
        self.kv_dtype = _kv_dtype(options, self._checkpoint)

    def weights_digest(self) -> str:
        return self._checkpoint.digest()

    def pool_blocks(self, layout: KvLayout, shard: Shard) -> int:
        asked, affordable = self._options.kv_blocks, usable_memory_bytes() // layout.block_bytes
        if asked is None:
            one_context = -(-self._context // layout.block_size)
            return min(max(_DEFAULT_POOL_BYTES // layout.block_bytes, one_context), affordable // 4)
        if asked > affordable:
            raise StartupError(
                f"--kv-blocks {asked} is over the {affordable} that all memory would hold"
            )
        return asked


class KernelsLoader(LlamaLoader):
    def __init__(self, files: ModelFiles, options: EngineOptions) -> None:
        if options.device != "cpu":
            raise StartupError(f"--backend kernels needs --device cpu, not {options.device!r}")
        if options.tensor_parallel_size > 1:
            raise StartupError("--backend kernels cannot be sharded: use --backend torch")
        super().__init__(files, options)

    def load(self, layout: KvLayout, memory: memoryview, threads: int, shard: Shard) -> Backend:
        # Imported late: the other back ends have no need of numba's kernels.
        from kvferry_engine.backends.cpu import CpuBackend

        return CpuBackend(self._checkpoint, layout, memory, threads)


def _kv_dtype(options: EngineOptions, checkpoint: Checkpoint) -> str:
    if options.dtype in DTYPES:
        return options.dtype
    if options.dtype != "auto":
        raise StartupError(f"--dtype must be auto, {', '.join(DTYPES)}, not {options.dtype!r}")
    # A CPU computes in fp32, and float16 keeps three bits more of that than bfloat16 would.
    if options.device == "cpu" and checkpoint.dtype == "bfloat16":
        return "float16"
    return checkpoint.dtype
