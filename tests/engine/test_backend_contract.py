"""What every back end promises. Only the kernels promise it bit for bit: see test_invariance."""

import numpy as np
import pytest
import torch

from kvferry_engine.backends.base import Chunk
from kvferry_engine.kv_layout import PAGE_TOKENS
from tests.engine.driving import BLOCK_SIZE, Model, random_tokens
from tests.support.models import load_reference

BACKENDS = ["kernels", "torch"]
TOKENS = random_tokens(150)
TABLE = [40, 3, 17, 63, 2, 9, 30, 31, 1, 22]
OTHER_TABLE = list(range(45, 55))


@pytest.fixture(params=BACKENDS)
def model(request, odd_model):
    return Model(odd_model, request.param)


@pytest.fixture(scope="module")
def reference(odd_model):
    with torch.no_grad():
        return load_reference(odd_model)(torch.tensor([TOKENS]), use_cache=True)


@pytest.fixture(scope="module")
def expected(reference):
    """A row of logits for each position."""
    return reference.logits[0].numpy()


def assert_close(actual, expected):
    # The reference keeps its KV in fp32, where the pool has float16.
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.02)


@pytest.mark.parametrize("cuts", [[], [1], [15, 16, 17], [64, 127, 129], range(140, 150)], ids=str)
def test_a_prompt_may_come_in_any_chunks(model, expected, cuts):
    assert_close(model.logits(TOKENS, TABLE, cuts), expected[-1])


def test_a_mixed_batch_gives_a_row_to_each_chunk_that_needs_one_in_order(model, expected):
    assert model.step(Chunk(TOKENS[:99], 0, TABLE, False)).shape == (0, model.shape.vocab_size)
    logits = model.step(
        Chunk(TOKENS[:20], 0, [50, 51], True),
        Chunk(random_tokens(30), 0, [52, 53], False),
        Chunk(TOKENS[99:100], 99, TABLE, True),
        Chunk(TOKENS[:1], 0, [54], True),
    )
    assert logits.dtype == np.float32
    assert_close(logits, expected[[19, 99, 0]])


def test_sequences_can_share_a_prefix_in_one_step(model, expected):
    model.step(Chunk(TOKENS[:32], 0, TABLE, False))
    logits = model.step(
        Chunk(TOKENS[32:40], 32, TABLE, True),
        Chunk(random_tokens(9), 32, [*TABLE[:2], 50], False),
        Chunk(TOKENS[32:45], 32, [*TABLE[:2], 51], True),
    )
    assert_close(logits, expected[[39, 44]])


def test_a_step_writes_only_the_blocks_of_its_own_tokens(model):
    model.step(Chunk(TOKENS[:40], 0, TABLE, False))
    before = model.blocks.copy()
    model.step(Chunk(TOKENS[40:64], 40, TABLE, True))
    assert set(np.flatnonzero((model.blocks != before).any(axis=1))) == set(TABLE[2:4])


def test_what_a_failed_transfer_left_in_the_pool_does_not_matter(model, expected):
    model.blocks[:] = 0xFF  # NaN, which a zero weight would not cancel.
    model.backend.adopt(range(len(model.blocks)))
    assert_close(model.logits(TOKENS, TABLE, [5, 70, 149]), expected[-1])


def test_host_memory_has_the_documented_layout(model, reference):
    model.logits(TOKENS, TABLE)
    config, full = model.shape, len(TOKENS) // BLOCK_SIZE
    pages = model.blocks[TABLE[:full]].view(np.float16)
    pages = pages.reshape(full, config.kv_heads, config.layers, 2, -1)
    for index, layer in enumerate(reference.past_key_values.layers):
        keys, values = (
            part[0, :, : full * BLOCK_SIZE].unflatten(1, (full, PAGE_TOKENS)).transpose(0, 1)
            for part in (layer.keys, layer.values)
        )
        assert_close(pages[:, :, index, 0], keys.transpose(2, 3).flatten(2).numpy())
        assert_close(pages[:, :, index, 1], values.flatten(2).numpy())


@pytest.mark.parametrize("reader", BACKENDS)
def test_blocks_copied_as_bytes_into_another_pool_continue_the_same(model, odd_model, reader):
    model.step(Chunk(TOKENS[:-1], 0, TABLE, False))
    other = Model(odd_model, reader)
    other.blocks[OTHER_TABLE] = model.blocks[TABLE]
    other.backend.adopt(OTHER_TABLE)
    moved = other.step(Chunk(TOKENS[-1:], len(TOKENS) - 1, OTHER_TABLE, True))
    stayed = model.step(Chunk(TOKENS[-1:], len(TOKENS) - 1, TABLE, True))
    if type(other.backend) is type(model.backend):
        np.testing.assert_array_equal(moved, stayed)
    else:
        assert_close(moved, stayed)
