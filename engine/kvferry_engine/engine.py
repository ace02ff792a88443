"""Puts a model, a pool, a scheduler and a sampler together."""

from collections.abc import Callable

from kvferry_common.errors import StartupError
from kvferry_common.model_files import ModelFiles
from kvferry_common.tokens import Token
from kvferry_engine.backends.base import Chunk
from kvferry_engine.backends.loader import WHOLE
from kvferry_engine.backends.selection import choose_loader
from kvferry_engine.kv_layout import PAGE_TOKENS, KvLayout
from kvferry_engine.options import EngineOptions
from kvferry_engine.resources import usable_threads
from kvferry_engine.sampler import Sampler
from kvferry_engine.scheduler import Budget, Scheduler, Step


class Engine:
    def __init__(
        self, files: ModelFiles, options: EngineOptions, allocate: Callable[[int], memoryview]
    ) -> None:
        """`allocate` gives that many zeroed bytes for the pool. Raises StartupError."""
        context = files.context_length(options.max_model_len)
        if options.block_size % PAGE_TOKENS:
            raise StartupError(f"--block-size must be a multiple of {PAGE_TOKENS}")
        loader = choose_loader(files, options)
        shape = loader.shape
        self.layout = KvLayout(
            shape.layers, shape.kv_heads, shape.head_dim, options.block_size, loader.kv_dtype
        )
        blocks = loader.pool_blocks(self.layout, WHOLE)
        self.memory = allocate(self.layout.pool_bytes(blocks))
        threads = options.threads or usable_threads()
        try:
            self._backend = loader.load(self.layout, self.memory, threads, WHOLE)
        except MemoryError as error:
            raise StartupError(f"the model does not fit in memory: {error}") from error
        self._sampler = Sampler(shape.vocab_size)

        limits = self._backend.limits
        if blocks <= limits.reserved_blocks:
            raise StartupError(f"--kv-blocks must be over {limits.reserved_blocks}")
        self.scheduler = Scheduler(blocks, options.block_size, limits, _budget(options, threads))
        self.vocab_size = shape.vocab_size
        self.weights_digest = loader.weights_digest()
        self.max_sequence_tokens = min(context, self.scheduler.pool.capacity * options.block_size)
        # A first step here spares the first request the page faults and lazy set-up.
        self._backend.step([Chunk([0], 0, [limits.reserved_blocks], needs_logits=True)])

    def run(self, step: Step, fetched_blocks: list[int]) -> list[Token]:
        """A token for each chunk that needs logits. It touches no state of the scheduler's."""
        if fetched_blocks:
            self._backend.adopt(fetched_blocks)
        logits = self._backend.step([chunk for _, chunk in step.work])
        tokens, end = [], 0
        for sequence, chunk in step.work:
            start, end = end, end + chunk.logit_rows
            if chunk.scores:
                self._sampler.score(logits[start:end], sequence, chunk.start)
            if chunk.needs_logits:
                tokens.append(self._sampler.sample(logits[end - 1], sequence))
        return tokens

    def stage(self, blocks: list[int], fetched_blocks: list[int]) -> None:
        """Makes host memory hold these blocks, some of which may have just been fetched."""
        if fetched_blocks:
            self._backend.adopt(fetched_blocks)
        self._backend.stage(blocks)


def _budget(options: EngineOptions, threads: int) -> Budget:
    if options.device != "cpu":
        return Budget(options.max_num_seqs, 4096, 512)
    return Budget(options.max_num_seqs, min(96 * threads, 2048), min(32 * threads, 512))
