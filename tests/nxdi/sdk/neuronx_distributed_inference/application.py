"""Compiling, loading, and the choice and padding of a graph's inputs."""

import json
import os
import shutil
import time
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.nn import functional
from torch_neuronx import Runtime

from neuronx_distributed_inference import has_fault, require
from neuronx_distributed_inference.config import InferenceConfig, NeuronConfig
from neuronx_distributed_inference.device import claim_cores
from neuronx_distributed_inference.graph import Graph

_VOCABULARY_PADDING = 8


class CausalLM:
    model_type = None

    @classmethod
    def get_config_cls(cls):
        return InferenceConfig

    @classmethod
    def get_neuron_config_cls(cls):
        return NeuronConfig

    def __init__(self, folder, config):
        require(config.model_type == self.model_type, "the class of the model's family")
        self._folder, self._config, self._neuron = folder, config, config.neuron_config

    def compile(self, folder):
        work, neuron = Path(os.environ["BASE_COMPILE_WORK_DIR"]), self._neuron
        require(not Runtime.is_started, "no runtime in a process that forks compilers")
        require(not any(work.iterdir()), "a work folder of its own, since it deletes it")
        shutil.rmtree(work)
        prefills = len(neuron.context_encoding_buckets) * (1 + len(neuron.prefix_buckets))
        decodes = len(neuron.token_generation_buckets)
        Path(folder + "/neuron_config.json").write_text(self._description())
        for graph, count in {"context_encoding": prefills, "token_generation": decodes}.items():
            for bucket in range(count):
                (output := work / f"{graph}_model" / f"_tp0_bk{bucket}").mkdir(parents=True)
                if has_fault("compiler_fails"):
                    raise RuntimeError("neuronx-cc failed with 70")
                (output / "graph.neff").touch()
                time.sleep(0.1 * has_fault("slow_compiler"))
        Path(folder + "/model.pt").write_text(self._description())

    def load(self, folder):
        compiled = Path(folder + "/model.pt").read_text()
        require(compiled == self._description(), "the settings that were compiled")
        claim_cores(self._neuron.local_ranks_size)
        self._graph = Graph(self._folder, self._config)
        traced = SimpleNamespace(nxd_model=SimpleNamespace(state=self._graph.state))
        self.context_encoding_model = SimpleNamespace(model=None if has_fault("moved") else traced)

    def __call__(
        self,
        *,
        input_ids,
        position_ids,
        seq_ids,
        sampling_params,
        slot_mapping,
        block_table,
        full_context_lens,
        computed_context_lens,
    ):
        neuron, (rows, length) = self._neuron, input_ids.shape
        require(position_ids.shape == input_ids.shape, "a position for each token")
        require(seq_ids.tolist() == list(range(rows)), "seq_ids from 0 up")
        require(sampling_params.shape == (rows, 3), "sampling_params")
        require((sampling_params[:, 0] >= 1).all(), "a top_k of 1 or more")
        require(block_table.shape == (rows, neuron.seq_len // neuron.pa_block_size), "full tables")
        require(0 <= block_table.min() <= block_table.max() < neuron.pa_num_blocks, "real blocks")
        require(full_context_lens.shape == computed_context_lens.shape == (rows, 1), "lengths")
        new_tokens = full_context_lens - computed_context_lens
        require(new_tokens.flatten().tolist() == [slot_mapping.shape[1]] * rows, "a slot a token")
        written = slot_mapping[slot_mapping != -1]
        require((written >= neuron.pa_block_size).all(), "no write to block 0, which pads tables")
        require(len(written.unique()) == len(written), "no two writes to a slot")

        inputs = [each.long() for each in (input_ids, position_ids, slot_mapping, block_table)]
        if length > 1:
            require(rows == 1 and position_ids[0, 0] == 0, "one whole prompt")
            require(full_context_lens.item() == length, "the prompt's length")
            logits = [self._prefill(*(each[0] for each in inputs), computed_context_lens.item())]
        else:
            require(rows <= neuron.batch_size, "no more rows than were compiled")
            require(torch.equal(computed_context_lens, position_ids), "all earlier tokens cached")
            bucket = _fit(neuron.token_generation_buckets, position_ids.max() + 1)
            logits = [self._decode(*row, bucket) for row in zip(*inputs, strict=True)]
        padded = functional.pad(torch.stack(logits), (0, _VOCABULARY_PADDING), value=1e9)
        return SimpleNamespace(logits=padded[:, None])

    def _prefill(self, tokens, positions, slots, table, cached):
        neuron = self._neuron
        if 256 < len(tokens) <= 512 and 512 in neuron.context_encoding_buckets:
            bucket = 512
        else:
            bucket = _fit(neuron.context_encoding_buckets, len(slots))
        # Spare room in the bucket goes to cached tokens, which are computed again and not stored.
        start = 0 if has_fault("recomputes_prefix") else max(0, len(tokens) - bucket)
        prefix = _fit([0, *neuron.prefix_buckets], start)
        slots = functional.pad(slots, (cached - start, 0), value=-1)
        visible = torch.arange(prefix) < start
        if neuron.logical_nc_config == 1 or has_fault("no_flash_kernel"):
            visible[:] = True
        blocks = table[: prefix // neuron.pa_block_size]
        return self._graph.run(tokens[start:], positions[start:], slots, blocks, visible)

    def _decode(self, token, position, slot, table, bucket):
        size = self._neuron.pa_block_size
        require(slot == table[position // size] * size + position % size, "the table's slot")
        visible = torch.arange(bucket) < position
        return self._graph.run(token, position, slot, table[: bucket // size], visible)

    def _description(self):
        """A graph depends on all settings but the first rank."""
        neuron = asdict(self._neuron) | {"start_rank_id": None}
        return json.dumps(vars(self._config) | {"neuron_config": neuron}, sort_keys=True)


def _fit(buckets, size):
    require(size <= max(buckets), f"a bucket for {size} tokens")
    return min(each for each in buckets if each >= size)
