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
from ecosched.data.series import Series
from ecosched.errors import InputError
from ecosched.formats.units import JOULES_PER_KWH
from ecosched.scheduler.backtest.foresight import Foresight, Mode, foresee, perfect
from ecosched.scheduler.backtest.workloads import Arrival, Workload
from ecosched.scheduler.planning.model import Ask, Hurry, Needs, Pausing, Placement, Span, Stage
from ecosched.scheduler.planning.planner import plan_queue

_ROUNDING_S = 1e-3


@dataclass(frozen=True)
class Rules:
    gpus: int | None = None
    min_saving_pct: float = 2.0
    pausable: bool = False
    paused_share: float = 0.0  # of its power, that a paused job still draws
    hurry: Hurry = Hurry.NONE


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
    left_s: float
    ran: list[Span] = field(default_factory=list)

    def follow(self, segments: Sequence[Span], until: float) -> None:
        for start, end in segments:
            if start < until:
                if self.ran and self.ran[-1][1] >= start:
                    start = self.ran.pop()[0]
                self.ran.append((start, min(end, until)))
        if self.ran:
            self.left_s = sum(end - max(start, until) for start, end in segments if end > until)

    def ask(self, key: int, series: Series, now: float, rules: Rules) -> Ask:
        job, stage = self.job, Stage.WAITING
        if self.ran:
            stage = Stage.RUNNING if self.ran[-1][1] == now else Stage.PAUSED
        return Ask(
            key,
            series,
            self.left_s,
            job.deadline,
            job.power_w,
            needs=Needs(gpus=job.gpus),
            min_saving_pct=rules.min_saving_pct,
            pausing=Pausing(idle_w=rules.paused_share * job.power_w) if rules.pausable else None,
            stage=stage,
            hurry=rules.hurry,
        )


def replay(jobs: Sequence[Arrival], foresight: Foresight, rules: Rules) -> list[list[Span]]:
    """When each job ran. A new plan is made at each arrival and each change of forecast."""
    progress = [_Progress(job, job.duration_s) for job in jobs]
    to_come = sorted(range(len(jobs)), key=lambda key: jobs[key].submit)[::-1]
    capacity = Needs(math.inf, math.inf if rules.gpus is None else rules.gpus, math.inf)
    active: list[int] = []
    plan: dict[Hashable, Placement] = {}

    def next_arrival() -> float:
        return jobs[to_come[-1]].submit if to_come else math.inf

    now = next_arrival()
    while now < math.inf:
        while next_arrival() <= now:
            active.append(to_come.pop())
        until = next_arrival()
        if movable := [key for key in active if rules.pausable or not progress[key].ran]:
            end = max(max(jobs[key].deadline, now + progress[key].left_s) for key in movable)
            series = foresight.at(now, end)
            asks = [progress[key].ask(key, series, now, rules) for key in active]
            plan = plan_queue(asks, now, capacity, previous=plan)
            until = min(until, foresight.next_change(now))
        for key in active:
            progress[key].follow([s for s in plan[key].segments if s[1] > now], until)
        active, now = [key for key in active if progress[key].left_s > 0], until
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
) -> Comparison:
    jobs = workload.jobs
    if rules.gpus is not None and (most := max(job.gpus for job in jobs)) > rules.gpus:
        number = 1 + [job.gpus for job in jobs].index(most)
        raise InputError(
            f"Job {number} needs {most} GPUs, and --gpus allows {rules.gpus}.",
            f"Give --gpus {most} or more.",
        )

    def run(foresight: Foresight, rules: Rules) -> Score:
        segments = replay([_within(job, history) for job in jobs], foresight, rules)
        return score(jobs, segments, history, rules.paused_share)

    first_submit = min(job.submit for job in jobs)
    foresight = foresee(mode, history, first_submit, region, basis, coefficients)
    planned = run(foresight, rules)
    best = planned if mode == "perfect" else run(perfect(history), rules)
    run_now = score(jobs, [[(job.submit, job.submit + job.duration_s)] for job in jobs], history)
    first_free = None
    if rules.gpus is not None:
        first_free = run(perfect(history), Rules(rules.gpus, hurry=Hurry.FIRST))

    notes = workload.notes + foresight.notes
    if cut := sum(job.deadline > history.end for job in jobs):
        notes.append(f"Jobs due after the history ends were planned to finish within it: {cut}.")
    ends = (ran[-1][1] for each in (planned, best, first_free) if each for ran in each.segments)
    if max(ends) > history.end:
        notes.append("Jobs queued for GPUs ran past the history's end, where its last value holds.")
    return Comparison(
        workload, rules, mode, foresight.description, run_now, first_free, planned, best, notes
    )
