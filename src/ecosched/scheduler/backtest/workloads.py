"""The jobs that a back-test replays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ecosched.data.series import Series
from ecosched.errors import InputError
from ecosched.formats import units
from ecosched.formats.times import iso
from ecosched.formats.units import DAY_S, HOUR_S
from ecosched.scheduler.planning.model import DEFAULT_SLACK_S

if TYPE_CHECKING:
    from ecosched.scheduler.jobs.job import Job

DEFAULT_POWER_W = 1000.0
_EVERY_S = 7 * HOUR_S  # so that jobs arrive at every hour of the day in turn
_LEAP_YEAR_S = 366 * DAY_S
_YEAR_OF_WEEKS_S = 364 * DAY_S


@dataclass(frozen=True)
class Arrival:
    submit: float
    duration_s: float
    deadline: float
    power_w: float = DEFAULT_POWER_W
    gpus: int = 1


@dataclass(frozen=True)
class Workload:
    jobs: list[Arrival]
    description: str
    notes: list[str]


def regular(
    start: float, end: float, duration_s: float = 4 * HOUR_S, due_in_s: float = DAY_S
) -> list[Arrival]:
    """A job every seven hours, from `start` to `end` inclusive."""
    submits = (start + n * _EVERY_S for n in range(math.floor((end - start) / _EVERY_S) + 1))
    return [Arrival(submit, duration_s, submit + due_in_s) for submit in submits]


def built_in(history: Series) -> Workload:
    """Over the last year, or the second half of a shorter history. The rest is learnt from."""
    span_s = history.end - history.start
    if span_s < DAY_S:
        raise InputError(
            f"The history covers {units.duration(span_s)}, and the built-in workload needs a day.",
            "Give a longer history, or shorter jobs with --jobs.",
        )
    start = history.end - min(max(span_s // (2 * DAY_S), 1) * DAY_S, _LEAP_YEAR_S)
    description = "built in: 4 h at 1 kW on one GPU, every 7 h, each due in 24 h"
    return Workload(regular(start, history.end - DAY_S), description, [])


def covered(job: Arrival, history: Series) -> bool:
    return history.covers(job.submit, job.submit + job.duration_s)


def span_of(history: Series) -> str:
    return f"The history runs from {iso(history.start)} to {iso(history.end)}."


def past(finished: Sequence["Job"], history: Series) -> Workload:
    """The user's own runs, as measured. Their power includes PUE."""
    jobs = []
    for job in finished:
        if job.finished_at and job.actual and (duration_s := job.actual.duration_s) > 0:
            submit = max(job.queued_at, job.not_before or 0)
            deadline = job.deadline or submit + duration_s + DEFAULT_SLACK_S
            working_kwh = job.actual.energy_kwh - job.actual.paused_energy_kwh
            power_w = working_kwh * units.JOULES_PER_KWH / duration_s
            jobs.append(Arrival(submit, duration_s, deadline, power_w, job.gpus))
    if not jobs:
        raise InputError(
            "No job of yours has run to its end yet.",
            "Give --jobs FILE, or leave out --past-jobs for the built-in workload.",
        )
    notes = []
    if not any(covered(job, history) for job in jobs):
        years = math.ceil((max(job.deadline for job in jobs) - history.end) / _YEAR_OF_WEEKS_S)
        back_s = years * _YEAR_OF_WEEKS_S
        jobs = [replace(j, submit=j.submit - back_s, deadline=j.deadline - back_s) for j in jobs]
        notes.append(
            f"The history does not cover your jobs, so they were moved {52 * abs(years)} weeks "
            f"{'back' if years > 0 else 'on'}, to the same season, weekday and UTC hour."
        )
    kept = [job for job in jobs if covered(job, history)]
    if not kept:
        raise InputError(
            f"{span_of(history)} None of your jobs ran then, or at that time of another year.",
            "Give a history that covers them.",
        )
    if len(kept) < len(jobs):
        notes.append(f"Jobs outside the history were left out: {len(jobs) - len(kept)}.")
    return Workload(kept, "your own past runs", notes)
