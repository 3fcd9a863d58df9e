"""Planning the queue again, but only when something that the plan rests on has changed.

What it rests on is stored with it, in one transaction. So whoever ticks next, after whatever
crash, can tell whether the plan still holds, and can name the cause if it does not.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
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
from ecosched.tracker.run.folder import time_worked_s

_SETTING = "planned_for"
_WATCHED_S = 7 * units.DAY_S  # of each forecast


class Cause(NamedTuple):
    """Why the queue is planned again."""

    happened: str
    to_job: int | None = None
    is_overrun: bool = False

    def told_to(self, job: Job) -> str:
        subject = "it " if self.to_job == job.id else f"job {self.to_job} " * bool(self.to_job)
        return subject + self.happened


class Replanner:
    def __init__(self, store: Store, capacity_of: CapacityOf) -> None:
        self._store, self._capacity_of = store, capacity_of

    def _series(self, job: Job, start: float, end: float) -> Series:
        return self._store.folder(job).grid().series(start, end)

    def preview(self, job: Job, now: float, grids: Mapping[str, Grid] | None = None) -> Job:
        """Where a job would go if it were queued now. Nothing is stored."""

        def series_of(other: Job, start: float, end: float) -> Series:
            own = grids[other.site] if grids and other.key == job.key else None
            return own.series(start, end) if own else self._series(other, start, end)

        others = [other for other in self._store.live() if other.key != job.key]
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
            facts = self._facts(jobs, before.get("at", now))
            cause = self._cause(before, facts, jobs, now)
            if not (cause := Cause("missed its window", missed.id) if missed else cause):
                return
            anew = bool(missed) or before.get("sites", []) != facts["sites"]
            anew = anew or _has_new_forecast(before, facts)
            kept = all(facts["jobs"].get(key) == was for key, was in before.get("jobs", {}).items())
            only_arrivals = kept and not anew and before.get("machine") == facts["machine"]
            only_arrivals = only_arrivals and len(facts["jobs"]) > len(before["jobs"])
            # Read before planning: a forecast that arrives meanwhile must count as a change.
            facts = self._facts(jobs, now)
            chooser = Chooser(store.home, self._capacity_of, self._series, now)
            placed = chooser.place_all(jobs, anew, only_arrivals)
            changes = [(job, placed[job.key]) for job in jobs if job.key in placed]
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
                store.apply(transitions.planned(job, new, _explain(job, new, cause, now)))
            store.set_setting(_SETTING, json.dumps(facts))

    def _facts(self, jobs: Sequence[Job], at: float) -> dict[str, Any]:
        planned = filter(placement.is_plannable, jobs)
        movable = [job for job in planned if job.state == State.WAITING or job.spec.pausable]
        shared = (job for job in with_alternatives(movable) if not job.source.is_users_rows)
        watched = {placement.figures_name(job): job for job in shared}
        sites = sorted({offer.site for job in jobs for offer in job.siting.offers} - {LOCAL})
        return {
            "at": at,
            "machine": _digest(self._capacity_of(LOCAL)),
            "sites": [[site, _digest(self._capacity_of(site))] for site in sites],
            "forecasts": {name: self._forecast(job, at) for name, job in watched.items()},
            "jobs": {
                str(job.id): [job.attempt, job.held, job.hurry == Hurry.FIRST, job.spec.deadline]
                for job in jobs
                if job.state != State.PILOTING and job.kind not in (Kind.ESTIMATE, Kind.SCHEDULE)
            },
        }

    def _forecast(self, job: Job, at: float) -> str | None:
        with suppress(EcoschedError):
            series = self._series(job, at, at + _WATCHED_S)
            return _digest((series.edges[1:-1], series.g_per_kwh))
        return None

    def _cause(
        self, before: dict[str, Any], facts: dict[str, Any], jobs: Sequence[Job], now: float
    ) -> Cause | None:
        old, new = before.get("jobs", {}), facts["jobs"]
        for job_id, (attempt, held, first, deadline) in new.items():
            if job_id not in old or old[job_id][0] != attempt:
                return Cause("arrived", int(job_id))
            if old[job_id][1:3] != [held, first]:
                return Cause(f"was {'paused' if held else 'started'} by hand", int(job_id))
            if old[job_id][3] != deadline:
                return Cause("has a new window", int(job_id))
        if ended := old.keys() - new.keys():
            return Cause("ended", min(map(int, ended)))
        awaited = dependencies.awaited(jobs)
        for job in jobs:
            # Only a share holds others up: a site finds room for its jobs by itself.
            if (
                job.share
                and job.state == State.RUNNING
                and job.plan
                and job.plan.reserved[-1][1] <= now
            ):
                overran = time_worked_s(self._store.folder(job).run()) >= job.longest_s
                return Cause("outran its estimate" if overran else "fell behind", job.id, overran)
            on_time = job.share and job.state == State.RUNNING and job.plan and not job.plan.late
            ahead = prospect(job, self._store.folder(job).run()) if on_time else None
            if ahead and ahead.estimate and ahead.overshoot_s(job, now) > job.leeway_s:
                return Cause("is slower than its estimate", job.id, is_overrun=True)
            unplanned = not (job.plan or job.held) and placement.is_plannable(job)
            if unplanned and all(o.plan and o.site == job.site for o in awaited.get(job.key, ())):
                return Cause("arrived", job.id)
        if new and before.get("machine") != facts["machine"]:
            return Cause("the machine's capacity or hours changed")
        if new and before.get("sites", []) != facts["sites"]:
            return Cause("a site's capacity or reach changed")
        return Cause("the forecast changed") if _has_new_forecast(before, facts) else None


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
