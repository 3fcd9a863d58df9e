"""What is in use when, as a step function of time.

All resources share one integer per step. Each has a field of bits, offset so that the field's
top bit turns on when the resource is overdrawn. One addition and one mask thus test them all.
"""

import math
import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from ecosched.data.series import Span
from ecosched.formats.hours import Hours
from ecosched.scheduler.planning.model import Ask, Needs, Stage

CLOSED = 1  # the lowest bit: outside the available hours
_BITS = 62
_MB_PER_GB = 1000
_NUMPY_FROM_STEPS = 150
_WORTH_LOADING_NUMPY = 500_000  # steps in all


class Claim(NamedTuple):
    amount: int
    mask: int  # the top bits of the resources that it uses


class Packing:
    """The fields for those resources that the jobs could exhaust."""

    def __init__(self, asks: Sequence[Ask], capacity: Needs, more_to_come: bool = False) -> None:
        self.empty = 0
        self._fields: list[tuple[int, frozenset[str] | None, int, int, int]] = []
        self._claims: dict[tuple[Needs, frozenset[str]], Claim] = {}
        # Jobs that are confined to some of the GPUs also compete for just those.
        pools = sorted({ask.only_gpus for ask in asks if ask.only_gpus}, key=sorted)
        limits: list[tuple[int, frozenset[str] | None, float]]
        limits = [(index, None, limit) for index, limit in enumerate(capacity) if limit < math.inf]
        limits += [(1, pool, len(pool)) for pool in pools]
        shift = 1
        for index, pool, limit in limits:
            most = _units(index, limit)
            if not more_to_come and _units(index, sum(ask.needs[index] for ask in asks)) <= most:
                continue
            started = sum(ask.stage is not Stage.WAITING for ask in asks)
            width = (most * (started + 2)).bit_length()  # started jobs may overdraw it
            if most and shift + width < _BITS:
                self._fields.append((index, pool, most, shift, 1 << (shift + width)))
                self.empty += ((1 << width) - 1 - most) << shift
                shift += width + 1

    def claim(self, needs: Needs, only_gpus: frozenset[str]) -> Claim:
        if (needs, only_gpus) not in self._claims:
            amount = mask = 0
            for index, pool, most, shift, top_bit in self._fields:
                if needs[index] and (pool is None or (only_gpus and only_gpus <= pool)):
                    # A job that is too big for the machine gets the whole machine.
                    amount += min(_units(index, needs[index]), most) << shift
                    mask |= top_bit
            self._claims[needs, only_gpus] = Claim(amount, mask)
        return self._claims[needs, only_gpus]


def _units(index: int, amount: float) -> int:
    return round(amount * _MB_PER_GB) if index == 2 else math.ceil(amount)


class Timeline:
    def __init__(self, empty: int, now: float, hours: Hours | None) -> None:
        self._times = array("d", [-math.inf])  # `_levels[i]` holds from `_times[i]`
        self._levels = array("q", [empty])
        self._hours = hours
        self._hours_until = now
        self._steps_seen = 0

    def _is_worth_numpy(self, steps: int) -> bool:
        self._steps_seen += steps
        is_paid_for = self._steps_seen > _WORTH_LOADING_NUMPY or "numpy" in sys.modules
        return steps >= _NUMPY_FROM_STEPS and is_paid_for

    def add(self, start: float, end: float, amount: int) -> None:
        if not amount or end <= start:
            return
        times, levels = self._times, self._levels
        first, last = self._split(start), self._split(end)
        if not self._is_worth_numpy(last - first):
            for index in range(first, last):
                levels[index] += amount
        else:
            import numpy as np

            np.frombuffer(levels, np.int64)[first:last] += amount
        for index in (last, first):
            if levels[index] == levels[index - 1]:
                del times[index], levels[index]

    def _split(self, moment: float) -> int:
        index = bisect_right(self._times, moment)
        if self._times[index - 1] == moment:
            return index - 1
        self._times.insert(index, moment)
        self._levels.insert(index, self._levels[index - 1])
        return index

    def free(self, start: float, end: float, claim: Claim, shortest_s: float = 0.0) -> list[Span]:
        """The stretches between `start` and `end` in which the claim fits."""
        amount, mask = claim
        if start + shortest_s > end or start >= end:
            return []
        if not mask:
            return [(start, end)]
        if mask & CLOSED and self._hours and end > self._hours_until:
            for closes, opens in self._hours.closed_spans(self._hours_until, end):
                self.add(closes, opens, CLOSED)
            self._hours_until = end
        times = self._times
        first, last = bisect_right(times, start) - 1, bisect_left(times, end)
        if self._is_worth_numpy(last - first):
            return self._free_among_many(start, end, claim, shortest_s, slice(first, last))
        spans: list[Span] = []
        since: float | None = start
        for index, level in enumerate(self._levels[first:last], first):
            if (level + amount) & mask:
                if since is not None:
                    if since + shortest_s <= times[index] > since:
                        spans.append((since, times[index]))
                    since = None
            elif since is None:
                since = times[index]
        if since is not None and since + shortest_s <= end:
            spans.append((since, end))
        return spans

    def _free_among_many(
        self, start: float, end: float, claim: Claim, shortest_s: float, steps: slice
    ) -> list[Span]:
        import numpy as np

        levels = np.frombuffer(self._levels, np.int64)[steps] + claim.amount
        levels &= claim.mask
        fits = np.zeros(len(levels) + 2, bool)
        np.equal(levels, 0, out=fits[1:-1])
        turns = (fits[1:] != fits[:-1]).nonzero()[0]
        moments = np.frombuffer(self._times).take(turns + steps.start, mode="clip")
        if fits[1]:
            moments[0] = start
        if fits[-2]:
            moments[-1] = end
        starts, ends = moments[::2], moments[1::2]
        long_enough = starts + shortest_s <= ends
        return list(zip(starts[long_enough].tolist(), ends[long_enough].tolist(), strict=True))

    def fits(self, start: float, end: float, claim: Claim) -> bool:
        return end <= start or self.free(start, end, claim) == [(start, end)]
