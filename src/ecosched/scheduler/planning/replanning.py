"""Planning the queue again, but only when something that the plan rests on has changed.

What it rests on is stored with it, in one transaction. So whoever ticks next, after whatever
crash, can tell whether the plan still holds, and can name the cause if it does not.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ecosched.data.grid import Grid
from ecosched.data.series import Series
from ecosched.errors import EcoschedError
from ecosched.formats import units
from ecosched.scheduler.accounting import budgets
from ecosched.scheduler.accounting.pricing import prospect
from ecosched.scheduler.jobs import dependencies, transitions
from ecosched.scheduler.jobs.job import Job, Kind, State, with_alternatives
from ecosched.scheduler.jobs.records import LOCAL, Hurry
from ecosched.scheduler.jobs.store import Store
from ecosched.scheduler.planning import placement
from ecosched.scheduler.planning.choosing import CapacityOf, Chooser
from ecosched.scheduler.planning.horizon import Horizon
from ecosched.tracker.run.folder import time_worked_s

_SETTING = "planned_for"
_ARRIVED = "arrived"
_MOST_NAMED = 50
_WATCHED_S = 7 * units.DAY_S  # of each forecast


class Cause(NamedTuple):
    """Why the queue is planned again."""

    happened: str
    to_job: int | None = None
    is_overrun: bool = False
    is_at_the_front: bool = False  # it is about a job that has started, or should have

    def told_to(self, job: Job) -> str:
        subject = "it " if self.to_job == job.id else f"job {self.to_job} " * bool(self.to_job)
        return subject + self.happened


class Replanner:
    def __init__(self, store: Store, capacity_of: CapacityOf) -> None:
        self._store, self._capacity_of = store, capacity_of
        self.horizon = Horizon()
        self._surveyed: tuple[Sequence[Job], list[Job], list[list[int]]] = (), [], []

    def _series(self, job: Job, start: float, end: float) -> Series:
        return self._store.folder(job).grid().series(start, end)

    def preview(
        self, job: Job, now: float, grids: Mapping[str, Grid] | None = None, alone: bool = False
    ) -> Job:
        """Where a job would go if it were queued now. Nothing is stored."""

        def series_of(other: Job, start: float, end: float) -> Series:
            own = grids[other.site] if grids and other.key == job.key else None
            return own.series(start, end) if own else self._series(other, start, end)

        others = [] if alone else [other for other in self._store.live() if other.key != job.key]
        after = tuple(other.id for other in others if other.id in job.spec.after and other.plan)
        trial = replace(job, kind=Kind.QUEUED, state=State.WAITING, plan=None, prediction=None)
        trial = replace(trial, spec=replace(job.spec, after=after))
        chooser = Chooser(self._store.home, self._capacity_of, series_of, now)
        placed = chooser.place_all([*others, trial], reconsider=False, only_arrivals=True)
        return replace(placed[job.key], kind=job.kind, spec=job.spec)

    def replan(self, now: float, missed: Job | None = None) -> None:
        store = self._store
        with store.transaction():
            jobs, before = store.live(), json.loads(store.setting(_SETTING) or "{}")
            near = self.horizon.near(jobs, now)
            facts = self._facts(jobs, near, before.get("at", now))
            causes = [Cause("missed its window", missed.id, False, True)] if missed else []
            if not (causes := causes + list(self._causes(before, facts, near, now))):
                return
            anew = bool(missed) or before.get("sites", []) != facts["sites"]
            anew = anew or _has_new_forecast(before, facts)
            only_arrivals = all(cause.happened == _ARRIVED for cause in causes)
            # Read before planning: a forecast that arrives meanwhile must count as a change.
            facts = self._facts(jobs, near, now)
            chooser = Chooser(store.home, self._capacity_of, self._series, now)
            placed = None
            if len(near) < len(jobs) and all(cause.is_at_the_front for cause in causes):
                placed = _front_alone(chooser, near, anew, now)
            if placed is None:
                near, placed = list(jobs), chooser.place_all(jobs, anew, only_arrivals)
            changes = [(job, placed[job.key]) for job in near if job.key in placed]
            refusals = [
                transitions.refused(job, reason, now, new.prediction)
                for job, new in changes
                if job.state == State.WAITING and not (job.prediction or job.active_run)
                if (reason := budgets.refusal(new))
            ]
            for refusal in refusals:
                store.apply(refusal)
            if refusals:
                return self.replan(now, missed)
            for job, new in changes:
                store.apply(transitions.planned(job, new, _explain(job, new, causes[0], now)))
            facts["planned"] = _planned(store.live())
            store.set_setting(_SETTING, json.dumps(facts))

    def _facts(self, jobs: Sequence[Job], near: Sequence[Job], at: float) -> dict[str, Any]:
        if self._surveyed[0] is not jobs:
            # Jobs further down the line wait, and most share the one object for their source.
            samples = {id(job.source): job for job in jobs if job.plan}.values()
            self._surveyed = jobs, list(samples), _planned(jobs)
        planned = filter(placement.is_plannable, [*self._surveyed[1], *near])
        movable = [job for job in planned if job.state == State.WAITING or job.spec.pausable]
        shared = (job for job in with_alternatives(movable) if not job.source.is_users_rows)
        watched = {placement.figures_name(job): job for job in shared}
        sites = sorted({offer.site for job in near for offer in job.siting.offers} - {LOCAL})
        return {
            "at": at,
            "machine": _digest((here := self._capacity_of(LOCAL))._replace(others=())),
            "others": _digest(here.others) if here.others else None,
            "sites": [[site, _digest(self._capacity_of(site))] for site in sites],
            "forecasts": {name: self._forecast(job, at) for name, job in watched.items()},
            "planned": self._surveyed[2],
        }

    def _forecast(self, job: Job, at: float) -> str | None:
        with suppress(EcoschedError):
            series = self._series(job, at, at + _WATCHED_S)
            return _digest((series.edges[1:-1], series.g_per_kwh))
        return None

    def _causes(
        self, before: dict[str, Any], facts: dict[str, Any], jobs: Sequence[Job], now: float
    ) -> Iterator[Cause]:
        awaited, were = dependencies.awaited(jobs), before.get("planned", [])
        for job in jobs:
            unplanned = not (job.plan or job.held) and placement.is_plannable(job)
            can_be = all(o.plan and o.site == job.site for o in awaited.get(job.key, ()))
            if unplanned and (can_be or not job.reason):  # if it cannot be, it must say why
                happened = "has a new window" if job.prediction else _ARRIVED
                yield Cause("was started by hand" if job.hurry == Hurry.FIRST else happened, job.id)
        gone = sorted(_ids(were) - _ids(facts["planned"])) if were != facts["planned"] else []
        for job in (
            job for n in gone[:_MOST_NAMED] for job in self._store.ended_in(range(n, n + 1))
        ):
            gone.remove(job.id)
            yield Cause("ended", job.id, is_at_the_front=bool(job.started_at))
        if gone:
            held = next((job for job in jobs if job.id == gone[0] and job.held), None)
            how = "paused" if held and held.started_at else "held"
            yield Cause(f"was {how} by hand" if held else "left the plan", gone[0])
        for job in jobs:
            # Only a share holds others up: a site finds room for its jobs by itself.
            is_running = job.share and job.state == State.RUNNING
            if is_running and job.plan and job.plan.reserved[-1][1] <= now:
                overran = time_worked_s(self._store.folder(job).run()) >= job.longest_s
                happened = "outran its estimate" if overran else "fell behind"
                yield Cause(happened, job.id, overran, is_at_the_front=True)
            elif is_running and job.plan and not job.plan.late:
                ahead = prospect(job, self._store.folder(job).run())
                if ahead.estimate and ahead.overshoot_s(job, now) > job.leeway_s:
                    yield Cause("is slower than its estimate", job.id, is_overrun=True)
        if facts["planned"] and before.get("machine") != facts["machine"]:
            yield Cause("the machine's capacity or hours changed")
        if facts["planned"] and before.get("others") != facts["others"]:
            yield Cause("other users' reservations changed")
        if facts["planned"] and before.get("sites", []) != facts["sites"]:
            yield Cause("a site's capacity or reach changed")
        if _has_new_forecast(before, facts):
            yield Cause("the forecast changed")


def _planned(jobs: Sequence[Job]) -> list[list[int]]:
    """The ids of the jobs in the plan, as runs from first to last."""
    runs: list[list[int]] = []
    for job in jobs:
        if job.plan and job.kind == Kind.QUEUED:
            if runs and runs[-1][1] == job.id - 1:
                runs[-1][1] += 1
            else:
                runs.append([job.id, job.id])
    return runs


def _ids(runs: list[list[int]]) -> set[int]:
    return set().union(*(range(first, last + 1) for first, last in runs))


def _front_alone(
    chooser: Chooser, near: Sequence[Job], anew: bool, now: float
) -> dict[str, Job] | None:
    """The jobs next in line move up. None if one must go back, among those that are not seen."""
    ends = {
        job.key: job.plan.reserved[-1][1] + job.leeway_s
        for job in near
        if job.plan and job.site == LOCAL and job.kind == Kind.QUEUED
    }
    hemmed = [
        replace(job, deadline=min(job.deadline or now, ends[job.key])) if job.key in ends else job
        for job in near
    ]
    placed = chooser.place_all(hemmed, anew, only_arrivals=False)
    for job in near:
        if job.key in ends and (new := placed.get(job.key)):
            if not (job.plan and new.plan) or new.plan.reserved[-1][1] > ends[job.key]:
                return None
            plan = replace(new.plan, crowded=job.plan.crowded or new.plan.crowded)
            placed[job.key] = replace(new, deadline=job.deadline, plan=plan)
    return placed


def _has_new_forecast(before: dict[str, Any], facts: dict[str, Any]) -> bool:
    known = before.get("forecasts", {})
    return any(known.get(name) != digest for name, digest in facts["forecasts"].items())


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def _explain(job: Job, placed: Job, cause: Cause, now: float) -> str | None:
    """A sentence for the job's history, unless the change is too small to mention."""
    old, new, reason = job.plan, placed.plan, placed.reason
    if old and placed.site != job.site:
        return f"Moved to {placed.site}, as {cause.told_to(job)}. {reason}".strip()
    if new and not old and job.state == State.WAITING:
        return f"Planned. {reason}"
    if not (old and new):
        return None if reason == job.reason else reason
    if job.state == State.WAITING:
        shift_s = new.segments[0][0] - (job.planned_start or now)
        what = f"Moved {units.duration(abs(shift_s))} {'later' if shift_s > 0 else 'earlier'}"
    else:
        shift_s = new.reserved[-1][1] - old.reserved[-1][1]
        what = f"Now planned to end within {units.duration(new.reserved[-1][1] - now)}"
    pauses = [start for start, _ in new.reserved[1:]]
    were = [start for start, _ in old.reserved[1:] if start > max(now, new.reserved[0][0])]
    moved = (abs(a - b) > job.leeway_s for a, b in zip(pauses, were, strict=False))
    if abs(shift_s) < job.leeway_s and not (cause.is_overrun and cause.to_job == job.id):
        if len(pauses) != len(were) or any(moved):
            what = "Its pauses were planned anew"
        elif new.late == old.late:
            return None
    lateness = ""
    if new.late != old.late:
        lateness = f", and may now {'miss' if new.late else 'meet'} its deadline"
    return f"{what}{lateness}, as {cause.told_to(job)}. {reason}".strip()
