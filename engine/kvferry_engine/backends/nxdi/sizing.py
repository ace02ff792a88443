"""How many ranks a model can have, and how many blocks fit beside its weights."""

from dataclasses import replace

from kvferry_common.errors import StartupError
from kvferry_engine.backends.nxdi.sdk import Chip
from kvferry_engine.kv_layout import DTYPES, KvLayout
from kvferry_engine.model.config import ModelConfig
from kvferry_engine.options import EngineOptions
from kvferry_engine.resources import usable_memory_bytes

_FEWEST_BLOCKS = 3
"""One pads block tables, and the self-test copies one to another."""
_POOL_SHARE = 0.5
"""Of what the weights leave. The rest is for the graphs' code and scratch space."""


def check_ranks(config: ModelConfig, ranks: int, hosts: int) -> None:
    def works(size: int) -> bool:
        # Padding would put spare heads in the cache, and NxDI masks a real token for each that it
        # adds to the vocabulary.
        needs_padding = config.heads % size or config.vocab_size % size
        return not needs_padding and (config.kv_heads % size == 0 or size % config.kv_heads == 0)

    sizes = list(filter(works, range(1, config.heads + 1)))
    if ranks not in sizes:
        raise StartupError(
            f"NxDI cannot spread {config.heads} heads, {config.kv_heads} KV heads and a vocabulary "
            f"of {config.vocab_size} over {ranks} ranks: "
            f"--tensor-parallel-size may be {', '.join(map(str, sizes))}"
        )
    counts = [n for n in sizes if ranks % n == 0]
    if hosts not in counts:
        raise StartupError(
            f"{ranks} ranks and {config.kv_heads} KV heads cannot be spread over {hosts} hosts: "
            f"--nnodes may be {', '.join(map(str, counts))}"
        )


def choose_blocks(
    config: ModelConfig, options: EngineOptions, layout: KvLayout, chip: Chip, length: int
) -> int:
    """The number is compiled into the graphs, so it comes from sizes and not from a device."""
    host_blocks = usable_memory_bytes() // layout.block_bytes
    if (asked := options.kv_blocks) is not None:
        if asked < _FEWEST_BLOCKS:
            raise StartupError(f"--backend nxdi needs --kv-blocks of {_FEWEST_BLOCKS} or more")
        if asked > host_blocks:
            raise StartupError(
                f"--kv-blocks {asked} is over the {host_blocks} that all host memory would hold"
            )
        return asked
    if chip.rank_bytes is None:
        raise StartupError(f"the memory of a {chip.name} is unknown to us: pass --kv-blocks")

    ranks = options.tensor_parallel_size
    rank_layout = replace(layout, kv_heads=max(1, config.kv_heads // ranks))
    weight_bytes = _rank_parameters(config, ranks) * DTYPES[layout.dtype].itemsize
    device_blocks = int((chip.rank_bytes - weight_bytes) * _POOL_SHARE) // rank_layout.block_bytes
    if device_blocks < _FEWEST_BLOCKS:
        raise StartupError(
            f"each rank's weights take {weight_bytes / 2**30:.1f} of the {chip.rank_bytes >> 30} "
            f"GiB of a {chip.name} core: raise --tensor-parallel-size"
        )
    full_batch = options.max_num_seqs * length // layout.block_size + 1
    # Host memory comes to hold a copy of each block that has travelled.
    return max(_FEWEST_BLOCKS, min(device_blocks, full_batch, host_blocks // 4))


def _rank_parameters(config: ModelConfig, ranks: int) -> int:
    """NxDI keeps the output head apart even where it is tied to the embedding."""
    heads = config.heads // ranks + max(1, config.kv_heads // ranks)
    layer = 2 * heads * config.head_dim + 3 * config.intermediate // ranks
    return config.hidden * (config.layers * layer + 2 * config.vocab_size // ranks)
