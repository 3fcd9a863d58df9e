"""Stepping the planner through time, as the daemon does, and pricing what it did.

The planner learns of a job when it is submitted, and of the grid only through a `Foresight`.
The true history enters afterwards, in `score`.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from ecosched.data.forecast.model import Floats
from ecosched.data.regions import Region
from ecosched.data.series import Series, Span
from ecosched.errors import InputError
from ecosched.formats.units import HOUR_S, JOULES_PER_KWH, counted
from ecosched.scheduler.backtest.foresight import Foresight, Mode, foresee, perfect
from ecosched.scheduler.backtest.weather_runs import WeatherRuns
from ecosched.scheduler.backtest.workloads import Arrival, Workload
from ecosched.scheduler.planning.board import Board
from ecosched.scheduler.planning.model import (
    Ask,
    Hurry,
    Needs,
    Pausing,
    Placement,
    Stage,
    usual_restart_s,
)
from ecosched.scheduler.planning.planner import plan_board, slot_in

_ROUNDING_S = 1e-3
_LONG_QUEUE = 30


@dataclass(frozen=True)
class Rules:
    gpus: int | None = None
    min_saving_pct: float = 2.0
    pausable: bool = False
    paused_share: float = 0.0  # of its power, that a paused job still draws
    hurry: Hurry = Hurry.NONE
    restart_s: float | None = None  # None is what the daemon assumes

    def pausing(self, job: Arrival) -> Pausing | None:
        if not self.pausable:
            return None
        restart_s = self.restart_s
        if restart_s is None:  # a job that still draws power is frozen, and does not start again
            restart_s = 0.0 if self.paused_share else usual_restart_s(job.duration_s)
        return Pausing(self.paused_share * job.power_w, restart_s)


@dataclass(frozen=True)
class Score:
    segments: list[list[Span]]  # by job, in input order
    co2_g: float
    missed_deadlines: int
    mean_wait_s: float

    def saving_pct(self, against: "Score") -> float | None:
        return 100 * (1 - self.co2_g / against.co2_g) if against.co2_g else None


@dataclass
class _Progress:
    job: Arrival
    pausing: Pausing | None
    ran: list[Span] = field(default_factory=list)
    is_done: bool = False

    def follow(self, segments: Sequence[Span], until: float) -> None:
        for start, end in segments:
            if start >= until:
                break
            if self.ran and self.ran[-1][1] >= start:
                start = self.ran.pop()[0]
            self.ran.append((start, min(end, until)))
        self.is_done = segments[-1][1] <= until

    def ask(self, key: int, series: Series, now: float, rules: Rules) -> Ask:
        job, stage = self.job, Stage.WAITING
        if self.ran:
            stage = Stage.RUNNING if self.ran[-1][1] == now else Stage.PAUSED
        return Ask(
            key,
            series,
            self.left_s(now),
            job.deadline,
            job.power_w,
            needs=Needs(gpus=job.gpus),
            min_saving_pct=rules.min_saving_pct,
            pausing=self.pausing,
            stage=stage,
            hurry=rules.hurry,
        )

    def left_s(self, now: float) -> float:
        """Each stop so far has added a restart to its work."""
        left_s, restart_s = self.job.duration_s, self.pausing.restart_s if self.pausing else 0.0
        for start, end in self.ran:
            left_s += restart_s * (end < now) - (end - start)
        return left_s


def replay(jobs: Sequence[Arrival], foresight: Foresight, rules: Rules) -> list[list[Span]]:
    """When each job ran. The whole queue is planned again at each change of forecast, and for
    each arrival that finds its best time taken; in a long queue, within the hour unless it is late.
    """
    progress = [_Progress(job, rules.pausing(job)) for job in jobs]
    to_come = sorted(range(len(jobs)), key=lambda key: jobs[key].submit)[::-1]
    capacity = Needs(math.inf, math.inf if rules.gpus is None else rules.gpus, math.inf)
    active: list[int] = []
    plan: dict[Hashable, Placement] = {}

    def next_arrival() -> float:
        return jobs[to_come[-1]].submit if to_come else math.inf

    def asks_of(keys: Sequence[int], now: float) -> list[Ask]:
        end = max(max(jobs[key].deadline, now + progress[key].left_s(now)) for key in keys)
        series = foresight.at(now, end)
        return [progress[key].ask(key, series, now, rules) for key in keys]

    def slot_arrivals_in(board: Board, until: float) -> float:
        """Returns when the whole queue is next to be planned."""
        while (now := next_arrival()) < until:
            placed = slot_in(board, asks_of(to_come[-1:], now)[0], now)
            if not placed or (placed.crowded and len(active) < _LONG_QUEUE):
                return now
            active.append(to_come.pop())
            plan[active[-1]] = placed
            if placed.crowded:
                until = min(until, now + HOUR_S)
        return until

    now = next_arrival()
    while now < math.inf:
        while next_arrival() <= now:
            active.append(to_come.pop())
        until = next_arrival()
        if any(rules.pausable or not progress[key].ran for key in active):
            board = Board(asks_of(active, now), now, capacity, None, plan, more_to_come=True)
            plan = plan_board(board)
            until = slot_arrivals_in(board, foresight.next_change(now))
        for key in active:
            progress[key].follow([s for s in plan[key].segments if s[1] > now], until)
        active, now = [key for key in active if not progress[key].is_done], until
    return [each.ran for each in progress]


def score(
    jobs: Sequence[Arrival], segments: list[list[Span]], history: Series, paused_share: float = 0.0
) -> Score:
    def area(start: float, end: float) -> float:
        return history.mean(start, end) * (end - start)

    co2_g, missed = 0.0, 0
    for job, ran in zip(jobs, segments, strict=True):
        running = sum(area(start, end) for start, end in ran)
        resting = area(ran[0][0], ran[-1][1]) - running
        co2_g += job.power_w * (running + paused_share * resting) / JOULES_PER_KWH
        missed += ran[-1][1] > job.deadline + _ROUNDING_S
    waits_s = (ran[0][0] - job.submit for job, ran in zip(jobs, segments, strict=True))
    return Score(segments, co2_g, missed, fmean(waits_s))


@dataclass(frozen=True)
class Comparison:
    workload: Workload
    rules: Rules
    mode: Mode
    knowledge: str  # what the planner was shown
    run_now: Score  # each job at its submission, whatever the capacity
    first_free: Score | None  # each as soon as its GPUs are free, where they are limited
    planned: Score
    perfect: Score
    notes: list[str]

    @property
    def share_of_perfect_pct(self) -> float | None:
        best_g = self.run_now.co2_g - self.perfect.co2_g
        saved_g = self.run_now.co2_g - self.planned.co2_g
        return 100 * saved_g / best_g if best_g > 1e-9 * self.run_now.co2_g else None


def _within(job: Arrival, history: Series) -> Arrival:
    """Hours that the history lacks cannot be priced, so no job may choose them."""
    return replace(job, deadline=min(job.deadline, history.end))


def compare(
    history: Series,
    workload: Workload,
    mode: Mode,
    rules: Rules,
    region: Region | None = None,
    basis: str | None = None,
    coefficients: Floats | None = None,
    weather: WeatherRuns | None = None,
) -> Comparison:
    jobs = workload.jobs
    if rules.gpus is not None and (most := max(job.gpus for job in jobs)) > rules.gpus:
        number = 1 + [job.gpus for job in jobs].index(most)
        raise InputError(
            f"Job {number} needs {counted(most, 'GPU')}, and --gpus allows {rules.gpus}.",
            f"Give --gpus {most} or more.",
        )

    def run(foresight: Foresight, rules: Rules) -> Score:
        segments = replay([_within(job, history) for job in jobs], foresight, rules)
        return score(jobs, segments, history, rules.paused_share)

    first_submit = min(job.submit for job in jobs)
    foresight = foresee(mode, history, first_submit, region, basis, coefficients, weather)
    planned = run(foresight, rules)
    best = planned if mode == "perfect" else run(perfect(history), rules)
    run_now = score(jobs, [[(job.submit, job.submit + job.duration_s)] for job in jobs], history)
    first_free = None
    if rules.gpus is not None:
        first_free = run(perfect(history), Rules(rules.gpus, hurry=Hurry.FIRST))

    notes = workload.notes + foresight.notes
    if weather and (unserved := sum(not weather.reaches(job.submit) for job in jobs)):
        notes.append(f"Jobs submitted when the weather file has no forecast: {unserved:,}.")
    if cut := sum(job.deadline > history.end for job in jobs):
        notes.append(f"Jobs due after the history ends were planned to finish within it: {cut}.")
    ends = (ran[-1][1] for each in (planned, best, first_free) if each for ran in each.segments)
    if max(ends) > history.end:
        notes.append("Jobs queued for GPUs ran past the history's end, where its last value holds.")
    return Comparison(
        workload, rules, mode, foresight.description, run_now, first_free, planned, best, notes
    )
