import os
from dataclasses import dataclass

from neuronx_distributed_inference import require


@dataclass(kw_only=True)
class NeuronConfig:
    """Any other keyword is an error here, where NxDI would only log a misspelt one."""

    seq_len: int
    max_context_length: int
    torch_dtype: str
    batch_size: int
    ctx_batch_size: int
    is_continuous_batching: bool
    enable_bucketing: bool
    context_encoding_buckets: list
    prefix_buckets: list
    token_generation_buckets: list
    is_block_kv_layout: bool
    is_prefix_caching: bool
    pa_num_blocks: int
    pa_block_size: int
    tp_degree: int
    local_ranks_size: int
    logical_nc_config: int
    start_rank_id: int = 0

    def __post_init__(self):
        contexts, tokens = self.context_encoding_buckets, self.token_generation_buckets
        require(self.is_block_kv_layout and self.is_prefix_caching, "both flags of block layout")
        require(self.is_continuous_batching and self.ctx_batch_size == 1, "one prompt a call")
        require(self.enable_bucketing and contexts and tokens, "buckets for both graphs")
        require(min(contexts) >= 128, "prefill buckets of 128 or more")
        require(max(contexts) <= self.max_context_length <= self.seq_len, "buckets within seq_len")
        require(max(tokens) <= self.seq_len, "buckets within seq_len")
        require(self.prefix_buckets == sorted(self.prefix_buckets), "prefix buckets in order")
        lengths = [*tokens, *self.prefix_buckets]
        require(not any(each % self.pa_block_size for each in lengths), "buckets of whole blocks")
        require(self.start_rank_id + self.local_ranks_size <= self.tp_degree, "ranks that exist")
        lnc = int(os.environ.get("NEURON_LOGICAL_NC_CONFIG", self.logical_nc_config))
        require(lnc == self.logical_nc_config, "the runtime's LNC")


class InferenceConfig:
    def __init__(self, neuron_config, load_config, **overrides):
        self.neuron_config = neuron_config
        load_config(self)
        vars(self).update(overrides)
        require(not self.sliding_window, "no sliding window in block layout")
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        ranks = neuron_config.tp_degree
        require(heads % ranks == 0 and 0 in (kv_heads % ranks, ranks % kv_heads), "even shards")
