"""The plan in the making: who is booked when, and where else each job could go."""

import heapq
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from ecosched.data.series import Span
from ecosched.formats.hours import Hours
from ecosched.formats.numbers import ROUNDING
from ecosched.formats.units import DAY_S
from ecosched.scheduler.planning.curve import latest_start
from ecosched.scheduler.planning.model import Ask, Needs, Placement, ahead
from ecosched.scheduler.planning.pausing import CRUMB_S
from ecosched.scheduler.planning.task import Spot, Task
from ecosched.scheduler.planning.timeline import Packing, Timeline

CLEAR_GAIN = 0.01  # of its CO2, for which a planned job moves
_CLEARLY_SOONER = 0.9  # of its wait
_MOST_WIDENINGS = 8


def in_order(tasks: Iterable[Task], rank: Callable[[Task], Any]) -> list[Task]:
    """By rank, but no job ahead of one that it waits for."""
    ranked = sorted(tasks, key=rank)
    if not any(task.before for task in ranked):
        return ranked
    position = {task: index for index, task in enumerate(ranked)}
    awaited = {task: sum(other in position for other in task.before) for task in ranked}
    ready, ordered = [position[task] for task in ranked if not awaited[task]], []
    while ready:
        ordered.append(ranked[heapq.heappop(ready)])
        for task in ordered[-1].behind:
            if task in position:
                awaited[task] -= 1
                if not awaited[task]:
                    heapq.heappush(ready, position[task])
    if len(ordered) < len(ranked):
        raise ValueError("the jobs wait for each other in a circle")
    return ordered


class Board:
    def __init__(
        self,
        asks: Sequence[Ask],
        now: float,
        capacity: Needs,
        hours: Hours | None,
        previous: Mapping[Hashable, Placement],
        more_to_come: bool = False,
    ) -> None:
        self.packing = packing = Packing(asks, capacity, more_to_come)
        self.now, self.capacity, self.hours = now, capacity, hours
        self.line = Timeline(packing.empty, now, hours)
        self._empty_line = Timeline(packing.empty, now, hours)
        known: dict[Hashable, Any] = {}
        self.tasks = [
            Task(ask, arrival, now, packing, hours, previous.get(ask.key), known)
            for arrival, ask in enumerate(asks)
        ]
        if any(ask.after for ask in asks):
            self._link()
        self.movable = [task for task in self.tasks if task.movable]
        for task in self.movable:
            if task.previous:
                _recall(task, task.previous)

    def _link(self) -> None:
        by_key = {task.ask.key: task for task in self.tasks}
        for task in self.tasks:
            if not task.started:
                task.before = [
                    by_key[key] for key in dict.fromkeys(task.ask.after) if key in by_key
                ]
                for other in task.before:
                    other.behind.append(task)
        ordered = in_order(self.tasks, lambda task: task.arrival)
        for task in ordered:
            task.earliest = max([task.earliest, *(t.earliest + t.longest_s for t in task.before)])
        for task in reversed(ordered):
            starts = (latest_start(other.target, other.longest_s) for other in task.behind)
            task.target = min([task.target, *starts])

    def put(self, task: Task, spot: Spot) -> None:
        task.spot = spot
        if task.claim.amount:
            task.book(self.line, spot, 1)

    def lift(self, task: Task) -> Spot:
        spot, task.spot = task.placed, None
        if task.claim.amount:
            task.book(self.line, spot, -1)
        return spot

    def bounds(self, task: Task) -> Span:
        """Between the jobs that it waits for and those that wait for it."""
        if not task.before and not task.behind:
            return task.earliest, math.inf
        return (
            max([task.earliest, *(other.spot.end for other in task.before if other.spot)]),
            min([math.inf, *(other.spot.start for other in task.behind if other.spot)]),
        )

    def allows(self, task: Task, spot: Spot) -> bool:
        first, last = self.bounds(task)
        within = first <= spot.start and spot.end <= min(last, task.limit)
        return within and task.fits(self.line, spot)

    def first_fit(self, task: Task, since: float = -math.inf, alone: bool = False) -> Spot:
        """However late that is."""
        first = max(since, task.earliest if alone else self.bounds(task)[0])
        reach_s = 2 * task.longest_s + DAY_S
        for _ in range(_MOST_WIDENINGS):
            line = self._empty_line if alone else self.line
            if spot := task.soonest(line, first, first + reach_s):
                return spot
            if task.started and not line.fits(self.now, first + reach_s, task.keeps):
                break  # what it holds is overdrawn, and waiting will not fix that
            reach_s *= 8
        return task.unbroken(first)

    def ideal(self, task: Task) -> Spot:
        if task.ideal is None:
            alone = partial(task.cleanest, self._empty_line, task.earliest, task.target)
            spot = task.once(task.likeness, alone)
            task.ideal = spot or self.first_fit(task, alone=True)
        return task.ideal

    def choose(self, task: Task) -> Spot | None:
        """The best place beside the others, for a job that is not on the board."""
        best: Spot | None = self.ideal(task)
        if best and not self.allows(task, best):
            first, last = self.bounds(task)
            best = task.cleanest(self.line, first, min(last, task.target))
            if not best and task.limit > task.target:
                best = task.soonest(self.line, first, min(last, task.limit))
        former = task.former
        if former and not (best and self.beats(task, best, former)) and self.allows(task, former):
            return former
        return best

    def beats(self, task: Task, new: Spot, old: Spot) -> bool:
        """Whether a job that was told `old` should move."""
        if new == old:
            return False
        sooner = new.end < old.end
        # Jobs that only wait their turn all move up, or one from far behind would take the gap.
        if task.ask.min_saving_pct and not (task.hurried or task.curve.flat):
            wait_s = old.start - self.now
            sooner = sooner and new.start - self.now <= _CLEARLY_SOONER * wait_s
        if old.end > task.target or task.hurried:
            return sooner or new.end <= task.target < old.end
        before, after = task.area(old), task.area(new)
        if sooner and after <= before * (1 + ROUNDING):
            return True
        return after < before * (1 - task.margin(CLEAR_GAIN))


def _goes_on(former: Spot, previous: Placement, now: float) -> bool:
    """Whether the job is just where its plan expected it to be."""
    left = ahead(previous.segments, now)
    is_as_long = len(left) == len(former.segments) and former.start == left[0][0]
    return is_as_long and abs(former.segments[-1][1] - left[-1][1]) < CRUMB_S


def _recall(task: Task, previous: Placement) -> None:
    ask, old, now = task.ask, previous.ask, task.now
    if not (left := ahead(previous.reserved, now)):
        return
    task.former = task.along(left) or task.along([*left[:-1], (left[-1][0], math.inf)])
    task.settled = (
        old is not None
        and old.series is ask.series
        and not (previous.crowded or previous.late or task.before or task.behind or ask.after)
        and task.former is not None
        and _goes_on(task.former, previous, now)
        and (old.deadline, old.earliest, old.after, old.hurry, old.pausing, old.min_saving_pct)
        == (ask.deadline, ask.earliest, ask.after, ask.hurry, ask.pausing, ask.min_saving_pct)
    )
    if task.settled:
        task.ideal = task.former
    elif previous.stands and task.former and task.former.start == previous.start:
        task.settled = True
