"""Puts a model, a pool, a scheduler and a sampler together."""

from collections.abc import Callable

from kvferry_common.errors import StartupError
from kvferry_common.model_files import ModelFiles
from kvferry_common.tokens import Token
from kvferry_engine.backends.base import Backend, Chunk
from kvferry_engine.backends.cpu import CpuBackend
from kvferry_engine.kv_layout import DTYPES, PAGE_TOKENS, KvLayout
from kvferry_engine.model.checkpoint import Checkpoint
from kvferry_engine.model.config import read_config
from kvferry_engine.options import EngineOptions
from kvferry_engine.resources import usable_memory_bytes, usable_threads
from kvferry_engine.sampler import Sampler
from kvferry_engine.scheduler import Budget, Scheduler, Step

_DEFAULT_POOL_BYTES = 1 << 30


class Engine:
    def __init__(
        self, files: ModelFiles, options: EngineOptions, allocate: Callable[[int], memoryview]
    ) -> None:
        """`allocate` gives that many zeroed bytes for the pool. Raises StartupError."""
        context = files.context_length(options.max_model_len)
        config = read_config(files, context)
        checkpoint = Checkpoint(files, config)
        if options.block_size % PAGE_TOKENS:
            raise StartupError(f"--block-size must be a multiple of {PAGE_TOKENS}")
        dtype = _kv_dtype(options, checkpoint)
        self.layout = KvLayout(
            config.layers, config.kv_heads, config.head_dim, options.block_size, dtype
        )
        blocks = _pool_blocks(options, self.layout, context)
        self.memory = allocate(self.layout.pool_bytes(blocks))
        threads = options.threads or usable_threads()
        try:
            self._backend = _load_backend(options, checkpoint, self.layout, self.memory, threads)
        except MemoryError as error:
            raise StartupError(f"the model does not fit in memory: {error}") from error
        self._sampler = Sampler(config.vocab_size)

        limits = self._backend.limits
        if blocks <= limits.reserved_blocks:
            raise StartupError(f"--kv-blocks must be over {limits.reserved_blocks}")
        self.scheduler = Scheduler(blocks, options.block_size, limits, _budget(options, threads))
        self.vocab_size = config.vocab_size
        self.weights_digest = checkpoint.digest()
        self.max_sequence_tokens = min(context, self.scheduler.pool.capacity * options.block_size)
        # A first step here spares the first request the page faults and lazy set-up.
        self._backend.step([Chunk([0], 0, [limits.reserved_blocks], needs_logits=True)])

    def run(self, step: Step, fetched_blocks: list[int]) -> list[Token]:
        """A token for each chunk that needs logits. It touches no state of the scheduler's."""
        if fetched_blocks:
            self._backend.adopt(fetched_blocks)
        logits = self._backend.step([chunk for _, chunk in step.work])
        choosing = [sequence for sequence, chunk in step.work if chunk.needs_logits]
        return [self._sampler.sample(row, each) for row, each in zip(logits, choosing, strict=True)]


def _kv_dtype(options: EngineOptions, checkpoint: Checkpoint) -> str:
    if options.dtype in DTYPES:
        return options.dtype
    if options.dtype != "auto":
        raise StartupError(f"--dtype must be auto, {', '.join(DTYPES)}, not {options.dtype!r}")
    # A CPU computes in fp32, and float16 keeps three bits more of that than bfloat16 would.
    if options.device == "cpu" and checkpoint.dtype == "bfloat16":
        return "float16"
    return checkpoint.dtype


def _pool_blocks(options: EngineOptions, layout: KvLayout, context: int) -> int:
    affordable = usable_memory_bytes() // layout.block_bytes
    if options.kv_blocks is None:
        wanted = max(_DEFAULT_POOL_BYTES // layout.block_bytes, -(-context // layout.block_size))
        return min(wanted, affordable // 4)
    if options.kv_blocks > affordable:
        raise StartupError(
            f"--kv-blocks {options.kv_blocks} is over the {affordable} that all memory would hold"
        )
    return options.kv_blocks


def _budget(options: EngineOptions, threads: int) -> Budget:
    if options.device != "cpu":
        return Budget(options.max_num_seqs, 4096, 512)
    return Budget(options.max_num_seqs, min(96 * threads, 2048), min(32 * threads, 512))


def _load_backend(
    options: EngineOptions,
    checkpoint: Checkpoint,
    layout: KvLayout,
    memory: memoryview,
    threads: int,
) -> Backend:
    on_cpu = options.device == "cpu"
    match options.backend:
        case "auto" | "kernels" if on_cpu:
            return CpuBackend(checkpoint, layout, memory, threads)
        case "kernels":
            raise StartupError(f"--backend kernels needs --device cpu, not {options.device!r}")
        case "auto" | "torch":
            # Imported late: torch costs seconds and 200 MiB, which the kernels do not need.
            from kvferry_engine.backends.torch import TorchBackend

            return TorchBackend(checkpoint, layout, memory, threads, options.device)
        case other:
            raise StartupError(f"--backend must be auto, kernels or torch, not {other!r}")
