"""A run's record over time: for pricing by epoch, by pause or by another series, and for charts."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from ecosched.data.series import Series
from ecosched.scheduler import parts, thinning
from ecosched.tracker.rundir import RunDir
from ecosched.units import JOULES_PER_KWH

MOST_SAMPLES = 50_000
_GAP_S = 5.0

Span = tuple[float, float]


class Interval(NamedTuple):
    start: float
    end: float
    worked_s: float  # unpaused seconds since the run began, by its end
    paused: bool
    cpu_kwh: float
    gpu_kwh: float
    ram_kwh: float

    @property
    def energy_kwh(self) -> float:
        return self.cpu_kwh + self.gpu_kwh + self.ram_kwh

    def priced(self, per_kwh: Series) -> float:
        return self.energy_kwh * per_kwh.mean(self.start, self.end)


@dataclass(frozen=True)
class Epochs:
    """One epoch, or several that passed between two readings."""

    first: int
    last: int
    duration_s: float
    energy_kwh: float
    co2_g: float | None

    @property
    def count(self) -> int:
        return self.last - self.first + 1


@dataclass(frozen=True)
class Record:
    intervals: list[Interval]
    epoch_ends: list[tuple[int, float]]

    @classmethod
    def of(cls, run: RunDir, pue: float, most_samples: int = MOST_SAMPLES) -> "Record":
        """Empty where the samples are gone."""
        intervals: list[Interval] = []
        ends: list[tuple[int, float]] = []
        scale = pue / JOULES_PER_KWH
        for part in parts.of(run):
            earlier_s = intervals[-1].worked_s if intervals else 0.0
            ends += [(epoch, earlier_s + at_s) for epoch, at_s in part.epoch_ends()]
            intervals += [
                Interval(
                    b.time - (b.elapsed_s - a.elapsed_s),
                    b.time,
                    earlier_s + b.active_s,
                    b.paused_s > a.paused_s,
                    (b.cpu_j - a.cpu_j) * scale,
                    (b.gpu_j - a.gpu_j) * scale,
                    (b.ram_j - a.ram_j) * scale,
                )
                for a, b in pairwise(thinning.samples(part, most_samples))
            ]
        return cls(intervals, ends)

    def priced(self, per_kwh: Series) -> float:
        return sum(interval.priced(per_kwh) for interval in self.intervals)

    def priced_pauses(self, per_kwh: Series) -> float:
        return sum(interval.priced(per_kwh) for interval in self.intervals if interval.paused)

    def working_spans(self) -> list[Span]:
        spans: list[Span] = []
        resumed = True
        for interval in self.intervals:
            if interval.paused:
                resumed = True
            elif resumed or interval.start - spans[-1][1] > _GAP_S:
                spans.append((interval.start, interval.end))
                resumed = False
            else:
                spans[-1] = spans[-1][0], interval.end
        return spans

    def epochs(self, g_per_kwh: Series | None) -> list[Epochs]:
        """The first holds the start-up. Pauses, and what follows the last epoch, are in none."""
        working = [interval for interval in self.intervals if not interval.paused]
        if not (working and self.epoch_ends):
            return []
        clock_s = [0.0, *(interval.worked_s for interval in working)]
        kwh = [0.0, *accumulate(interval.energy_kwh for interval in working)]
        grams = [0.0, *accumulate(i.priced(g_per_kwh) for i in working)] if g_per_kwh else None

        def by(totals: list[float], at_s: float) -> float:
            index = min(max(bisect_left(clock_s, at_s), 1), len(working))
            share = (at_s - clock_s[index - 1]) / (clock_s[index] - clock_s[index - 1] or 1)
            return totals[index - 1] + (totals[index] - totals[index - 1]) * min(max(share, 0), 1)

        return [
            Epochs(
                min(previous + 1, epoch),  # a restarted job may count from an earlier epoch
                epoch,
                end_s - start_s,
                by(kwh, end_s) - by(kwh, start_s),
                by(grams, end_s) - by(grams, start_s) if grams else None,
            )
            for (previous, start_s), (epoch, end_s) in pairwise([(0, 0.0), *self.epoch_ends])
        ]
