"""Threads and memory stay within a container's limits, under either version of cgroups."""

import os

import psutil
import pytest

from kvferry_engine.resources import usable_cores, usable_memory_bytes, usable_threads

QUOTA, PERIOD = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
V1_MEMORY = "memory/memory.limit_in_bytes"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"{content}\n")
    return folder


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "175000 50000"}, 3),
        ({"cpu.max": "10000 100000"}, 1),
        ({"cpu.max": "6400000 100000"}, 8),
        ({"cpu.max": ""}, 8),
        ({QUOTA: -1, PERIOD: 100000}, 8),
        ({QUOTA: 300000, PERIOD: 100000}, 3),
    ],
)
def test_threads_stay_within_the_quota_and_the_affinity(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert usable_threads(fill(tmp_path, files)) == threads


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({}, None),
        ({"memory.max": "max"}, None),
        ({"memory.max": 1 << 28}, 1 << 28),
        ({V1_MEMORY: 1 << 27}, 1 << 27),
        ({V1_MEMORY: 9223372036854771712}, None),
    ],
)
def test_memory_is_the_lesser_of_the_limit_and_the_machine(tmp_path, files, limit):
    assert usable_memory_bytes(fill(tmp_path, files)) == (limit or psutil.virtual_memory().total)


def test_only_cores_in_the_affinity_mask_are_used(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 5, 9000}, raising=False)
    assert sorted(usable_cores()) == [1, 5, 9000]


@pytest.mark.parametrize(("count", "cores"), [(3, [0, 1, 2]), (None, [0])])
def test_a_system_without_affinity_uses_every_core(tmp_path, monkeypatch, count, cores):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: count)
    assert usable_cores() == cores
    assert usable_threads(tmp_path) == len(cores)
