"""Which graphs are compiled, and where they are kept."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvferry_common.errors import StartupError
from kvferry_common.fleet import Role
from kvferry_engine.backends.buckets import choose_buckets
from kvferry_engine.backends.compile_cache import CompileCache
from kvferry_engine.backends.torch.fixed_loader import choose_graphs
from kvferry_engine.options import EngineOptions


@pytest.mark.parametrize(
    ("options", "context", "token"),
    [
        ({}, (128, 256, 512, 1008), (128, 256, 512, 1008)),
        ({"role": Role.PREFILL}, (128, 256, 512, 1008), (1008,)),
        ({"role": Role.DECODE, "token_buckets": (64, 2048)}, (1008,), (64, 1008)),
        ({"context_buckets": (1008,), "token_buckets": (32,)}, (1008,), (32, 1008)),
    ],
)
def test_each_phase_can_take_the_longest_sequence(options, context, token):
    assert choose_buckets(EngineOptions(**options), 1000) == (context, token)


def test_long_sequences_decode_in_smaller_batches():
    options = EngineOptions(device="neuron", role=Role.DECODE, token_buckets=(1024, 32768))
    assert choose_graphs(options, 1 << 18) == (
        [(1, 512, 1 << 18)],
        [(1, 1, 1024), (8, 1, 1024), (64, 1, 1024), (1, 1, 32768), (4, 1, 32768), (1, 1, 1 << 18)],
    )


def test_an_entry_is_built_once_for_writers_that_start_together(tmp_path):
    built, together = [], threading.Barrier(4)

    def build(draft):
        built.append(draft)
        (draft / "graph").write_text("whole")

    def get(_):
        together.wait()
        return (CompileCache(tmp_path, "any", {"size": 1}).get(build) / "graph").read_text()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(get, range(4))) == ["whole"] * 4
    assert len(built) == 1
    CompileCache(tmp_path, "any", {"size": 2}).get(build)
    assert len(built) == 2


def test_a_failed_build_leaves_no_entry(tmp_path):
    def fail(draft):
        (draft / "graph").write_text("half")
        raise RuntimeError

    cache = CompileCache(tmp_path, "any", {})
    with pytest.raises(RuntimeError):
        cache.get(fail)
    assert not list(tmp_path.rglob("graph"))
    assert (cache.get(lambda draft: (draft / "other").touch()) / "other").exists()


def test_where_locks_do_not_reach_the_first_to_end_wins(tmp_path):
    cache = CompileCache(tmp_path, "any", {})

    def lose(draft):
        (draft / "graph").write_text("ours")
        cache.folder.mkdir()
        (cache.folder / "graph").write_text("another host's")

    assert (cache.get(lose) / "graph").read_text() == "another host's"
    assert len(list(tmp_path.rglob("graph"))) == 1


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="--compile-cache"):
        CompileCache(tmp_path / "file", "any", {}).get(print)
