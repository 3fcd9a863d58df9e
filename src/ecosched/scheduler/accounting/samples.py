"""A run's samples over time: for pricing by epoch, by pause or by another series, and for charts.

They are running totals, so a long record can be thinned and its sums stay exact.
"""

import mmap
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from ecosched.data.series import Series, Span
from ecosched.formats.units import JOULES_PER_KWH
from ecosched.tracker.records import Sample
from ecosched.tracker.run.folder import RunDir, parts_of

MOST_SAMPLES = 50_000
_GAP_S = 5.0
_LINE_BYTES = 80
_WHOLLY_PAUSED = 0.999


def _at(record: mmap.mmap, offset: int) -> tuple[int, Sample] | None:
    """The first whole sample that begins after `offset`, and where it begins."""
    begin = record.find(b"\n", offset) + 1
    while begin and (end := record.find(b"\n", begin)) > 0:
        with suppress(ValueError, TypeError):
            return begin, Sample(*map(float, record[begin:end].split(b",")))
        begin = end + 1
    return None


def _is_mixed(before: Sample, after: Sample) -> bool:
    """Whether a pause or a suspend begins or ends between them."""
    elapsed_s = after.elapsed_s - before.elapsed_s
    paused = 0 < after.paused_s - before.paused_s < _WHOLLY_PAUSED * elapsed_s
    return paused or abs(after.time - before.time - elapsed_s) > 5


def _within(
    record: mmap.mmap, before: tuple[int, Sample], after: tuple[int, Sample]
) -> Iterator[Sample]:
    if _is_mixed(before[1], after[1]):
        middle = _at(record, (before[0] + after[0]) // 2)
        if not middle or middle[0] >= after[0]:
            middle = _at(record, before[0])
        if middle and middle[0] < after[0]:
            yield from _within(record, before, middle)
            yield middle[1]
            yield from _within(record, middle, after)


def thinned(run: RunDir, most: int | None) -> Iterator[Sample]:
    """About `most` samples, evenly spread, with the first, the last and the edges of pauses."""
    size_bytes = run.samples_file.stat().st_size if run.samples_file.exists() else 0
    if most is None or size_bytes <= most * _LINE_BYTES:
        yield from run.samples()
        return
    with (
        open(run.samples_file, "rb") as file,
        mmap.mmap(file.fileno(), size_bytes, access=mmap.ACCESS_READ) as record,
    ):
        tail = range(max(size_bytes - 8 * _LINE_BYTES, 0), size_bytes, _LINE_BYTES // 4)
        offsets = [*range(0, size_bytes, size_bytes // most), *tail]
        found = sorted(dict(filter(None, (_at(record, at) for at in offsets))).items())
        yield from (sample for _, sample in found[:1])
        for before, after in pairwise(found):
            yield from _within(record, before, after)
            yield after[1]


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
class Trace:
    intervals: list[Interval]
    epoch_ends: list[tuple[int, float]]

    @classmethod
    def of(cls, run: RunDir, pue: float, most_samples: int = MOST_SAMPLES) -> "Trace":
        """Empty where the samples are gone."""
        intervals: list[Interval] = []
        ends: list[tuple[int, float]] = []
        scale = pue / JOULES_PER_KWH
        for part in parts_of(run):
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
                for a, b in pairwise(thinned(part, most_samples))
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
