"""Seeds keep every promise, and do the same in every run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kvferry_engine.core.kv_cache import KvCache
from tests.simulation.__main__ import main
from tests.simulation.scenario import choose_scenario, seeds_where
from tests.simulation.world import simulate


def last_line(hash_seed, *arguments):
    command = [sys.executable, "-m", "tests.simulation", *arguments]
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    root = Path(__file__).parents[2]
    ran = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout.splitlines()[-1]


@pytest.mark.extended
def test_the_last_line_depends_on_the_seeds_alone():
    """In the second run each process has run other seeds before than in the first."""
    arguments = "--start=1000", "--seeds=2"
    line = last_line("1", *arguments)
    assert line == last_line("2", *arguments, "--processes=2")
    assert re.fullmatch(r"seeds=2 requests=500 .* violations=0 .* digest=\w+", line)


@pytest.mark.extended
def test_a_failure_names_its_seed_and_replays_exactly(monkeypatch, capsys):
    monkeypatch.setattr(KvCache, "free", lambda *_: None)
    assert main(["--start=7", "--seeds=1"]) == 1
    report = capsys.readouterr().out.splitlines()
    assert report[0] == "Seed 7 has failed. For its whole history: make simulate ARGS='--replay 7'"
    assert main(["--replay=7"]) == 1
    *history, digest = capsys.readouterr().out.splitlines()
    assert "VIOLATION" in history[-1]
    assert history[-1] in report
    assert report[-1].endswith(digest)


# The next two keep seeds that have found bugs. They go by what those seeds chose, since a number
# comes to mean another scenario whenever one more choice is added.


def test_a_worker_runs_ahead_without_mixed_batches():
    def suits(scenario):
        limits = [each.limits for each in scenario.workers if not each.speculates]
        is_limited = any(each.runs_ahead and not each.mixed_batches for each in limits)
        return (
            is_limited and scenario.routing.disaggregate == "never" and len(scenario.workers) == 2
        )

    assert not simulate(next(seeds_where(suits))).violation


@pytest.mark.extended
def test_a_drain_that_cuts_requests_short_replays_exactly():
    def suits(scenario):
        is_slow = scenario.latency_ticks > 10 and "long answer" in scenario.features
        return "coordinator's drain" in scenario.faults and scenario.drain_s < 1 and is_slow

    seed = next(seeds_where(suits))
    assert simulate(seed) == simulate(seed)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("seed", "fault"),
    [
        pytest.param(288, "replaced adapter", id="two loads of adapters wait for each other"),
        pytest.param(486, "full pool", id="a stalled prompt preempts another without end"),
    ],
)
def test_a_rare_hang_stays_mended(seed, fault):
    """These need their exact timing, so they go by number."""
    assert fault in choose_scenario(seed).faults, "the number has come to mean another scenario"
    assert not simulate(seed).violation


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_a_minute_of_seeds_keeps_every_promise(capsys):
    assert main(["--seeds=70"]) == 0, capsys.readouterr().out
