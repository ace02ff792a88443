"""Cuts a load down to what can be simulated a few dozen times in a minute."""

import bisect
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from kvferry_cli.bench.figures import LatencyTargets
from kvferry_cli.bench.prompts import Segment
from kvferry_cli.bench.workloads import Arrival, Workload
from kvferry_cli.plan.errors import PlanError
from kvferry_cli.plan.estimates import Size, lifetime_s, sizes_of
from kvferry_cli.plan.lengths import Lengths, draw
from kvferry_cli.plan.profile import Profile
from kvferry_cli.plan.simulation import Fleet

_BUDGET_S = 1.2
"""Of this process's time for one simulation, as `_cost_s` reckons it."""
_LIFETIMES = 5
"""The least that a steady load lasts. The first warms the fleet up, and the last goes unjudged."""
_MOST_ARRIVALS = 1_000_000


@dataclass(frozen=True)
class Load:
    workload: Workload
    share: float = 1.0
    """How much of it one simulation can afford."""
    until_s: float | None = None
    """If set, it is a stretch of a load that goes on, and is cut off there."""
    margin_s: float = 0.0
    """Requests this close to either end are not judged."""
    offset_s: float | None = None
    """Where it begins, if it is part of a trace."""

    @property
    def span_s(self) -> float:
        arrivals = self.workload.arrivals
        return self.until_s or (arrivals[-1].at_s if arrivals else 0.0)

    def is_judged(self, sent_s: float) -> bool:
        return self.margin_s <= sent_s <= (self.until_s or math.inf) - self.margin_s

    def slice_of(self, fleet: Fleet) -> tuple[Fleet, float]:
        """A smaller fleet of about the same ratio, and the share of the load that it gets.

        Each of its workers is at least as busy as in the whole, and has fewer peers to share a
        burst with, so a slice errs towards too many workers.
        """
        if self.share >= 1:
            return fleet, 1.0
        sizes = [each for each in (fleet.prefill, fleet.decode) if each]
        most = max(self.share, 1 / min(sizes))

        def merit(counts: tuple[int, ...]) -> float:
            shares = [count / size for count, size in zip(counts, sizes, strict=True)]
            return min(shares) / max(shares) * (1 - 0.25 / min(counts))

        ranges = [range(1, math.floor(most * size + 1e-9) + 1) for size in sizes]
        counts = max(itertools.product(*ranges), key=merit)
        share = max(count / size for count, size in zip(counts, sizes, strict=True))
        coordinators = max(1, round(fleet.coordinators * share))
        return Fleet(counts[0] if fleet.prefill else 0, counts[-1], coordinators), share

    def thinned(self, share: float) -> Workload:
        """Evenly by size, so that the part has the lengths of the whole."""
        if share >= 1:
            return self.workload
        by_size = sorted(self.workload.arrivals, key=_size_then_chance)
        count = max(1, round(share * len(by_size)))
        kept = [by_size[int((index + 0.5) * len(by_size) / count)] for index in range(count)]
        return replace(self.workload, arrivals=tuple(sorted(kept)))


@dataclass(frozen=True)
class Sizing:
    profile: Profile
    targets: LatencyTargets
    effort: float

    def steady(self, rate: float, prompts: Lengths, outputs: Lengths, shared_tokens: int) -> Load:
        """Poisson arrivals."""
        shared = (Segment("shared", shared_tokens),) if shared_tokens else ()

        def arrivals(count: int, span_s: float) -> tuple[Arrival, ...]:
            rng = Random(0)
            times = sorted(rng.uniform(0, span_s) for _ in range(count))
            drawn = zip(times, draw(prompts, count, rng), draw(outputs, count, rng), strict=True)
            return tuple(
                Arrival(at_s, (*shared, Segment(str(index), prompt)), output)
                for index, (at_s, prompt, output) in enumerate(drawn)
            )

        sizes = sizes_of(Workload(arrivals=arrivals(500, 1)), self.profile)
        margin_s, affordable = self._scale(sizes)
        span_s = max(_LIFETIMES * margin_s, affordable / rate)
        if (count := math.ceil(rate * span_s)) > _MOST_ARRIVALS:
            raise PlanError(f"--rate {rate:g} is too much to simulate: plan a part of the load")
        workload = Workload(arrivals=arrivals(count, count / rate))
        return Load(workload, (affordable + 1) / count, count / rate, margin_s)

    def replay(self, workload: Workload) -> Load:
        """All of it if that is affordable, and otherwise its busiest stretch."""
        arrivals = workload.arrivals
        sizes = sizes_of(workload, self.profile)
        margin_s, affordable = self._scale(sizes)
        whole = Load(workload, min(1.0, affordable / len(arrivals)))
        span_s = max(_LIFETIMES * margin_s, whole.span_s * whole.share)
        if span_s >= whole.span_s:
            return whole

        times = [each.at_s for each in arrivals]
        totals = [0.0, *itertools.accumulate(map(self._busy_s, sizes))]
        starts = range(bisect.bisect(times, whole.span_s - span_s))
        stretches = ((first, bisect.bisect(times, times[first] + span_s)) for first in starts)
        first, _ = max(stretches, key=lambda each: totals[each[1]] - totals[each[0]])
        # The margins come on top, so that all of the peak is judged.
        offset_s = times[first] - margin_s
        first = bisect.bisect_left(times, offset_s)
        end = bisect.bisect(times, offset_s + span_s + 2 * margin_s)
        kept = tuple(each._replace(at_s=each.at_s - offset_s) for each in arrivals[first:end])
        share = _BUDGET_S * self.effort / sum(map(self._cost_s, sizes[first:end]))
        return Load(Workload(arrivals=kept), share, span_s + 2 * margin_s, margin_s, offset_s)

    def _scale(self, sizes: Sequence[Size]) -> tuple[float, float]:
        """A request's lifetime, and how many requests one simulation can afford."""
        affordable = _BUDGET_S * self.effort / statistics.fmean(map(self._cost_s, sizes))
        return lifetime_s(sizes, self.profile, self.targets), max(50, affordable)

    def _cost_s(self, size: Size) -> float:
        """Roughly what simulating a request takes. A clock would make plans differ by machine."""
        chunks = (size.prompt - size.cached) / self.profile.decode.prefill_tokens_beside_decodes
        return 1e-6 * (600 + 0.25 * size.prompt + 30 * chunks + 2 * size.output)

    def _busy_s(self, size: Size) -> float:
        longest, fullest = max(self.profile.prefill.prompts), max(self.profile.decode.short_steps)
        prefill_s = (size.prompt - size.cached) * longest.seconds / longest.tokens
        return prefill_s + size.output * fullest.seconds / fullest.streams


def at_rate(workload: Workload, rate: float) -> Workload:
    """The same requests, closer together or further apart."""
    arrivals = workload.arrivals
    if not arrivals[-1].at_s:
        raise PlanError("--rate needs a trace whose requests do not all come at once")
    scale = len(arrivals) / rate / arrivals[-1].at_s
    return Workload(arrivals=tuple(each._replace(at_s=each.at_s * scale) for each in arrivals))


def _size_then_chance(arrival: Arrival) -> tuple[int, int, float]:
    # Among requests of one size, every so-manyth in time would come more evenly than the whole.
    prompt_tokens = sum(each.length for each in arrival.prompt)
    return prompt_tokens, arrival.output_tokens, math.sin(arrival.at_s * 1e6)
