"""Planning the queue again, but only when something that the plan rests on has changed.

What it rests on is stored with it, in one transaction. So whoever ticks next, after whatever
crash, can tell whether the plan still holds, and can name the cause if it does not.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ecosched.data.grid import Grid
from ecosched.data.series import Series
from ecosched.errors import EcoschedError
from ecosched.formats import units
from ecosched.scheduler.accounting import budgets
from ecosched.scheduler.backends.sites import Sites
from ecosched.scheduler.jobs import dependencies, moves
from ecosched.scheduler.jobs.folder import JobFolder
from ecosched.scheduler.jobs.job import Job, Kind, Outcome, State
from ecosched.scheduler.jobs.records import LOCAL, Capacity
from ecosched.scheduler.jobs.store import Store
from ecosched.scheduler.planning import choosing, placement
from ecosched.scheduler.planning.placement import Columns, SeriesOf
from ecosched.system.home import Home
from ecosched.tracker.run.folder import time_worked_s

_SETTING = "planned_for"
_WATCHED_S = 7 * units.DAY_S  # of each forecast


class Replanner:
    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store = home, store

    def _folder(self, job: Job) -> JobFolder:
        return JobFolder(self._home, job)

    def _series(self, job: Job, start: float, end: float) -> Series:
        return self._folder(job).grid().series(start, end)

    def _place(
        self,
        jobs: Sequence[Job],
        series_of: SeriesOf,
        machine: Capacity,
        now: float,
        anew: bool,
        only_arrivals: bool = False,
    ) -> dict[str, Columns]:
        if not any(job.siting for job in jobs):
            return placement.place_all(
                jobs, self._folder, series_of, machine, now, only_arrivals=only_arrivals
            )
        chooser = choosing.Chooser(Sites(self._home), self._folder, series_of, machine, now)
        return chooser.place_all(jobs, reconsider=anew)

    def preview(
        self, job: Job, machine: Capacity, now: float, grids: Mapping[str, Grid] | None = None
    ) -> Columns:
        """Where a job would go if it were queued now. Nothing is stored."""

        def series_of(other: Job, start: float, end: float) -> Series:
            own = grids[other.site] if grids and other.key == job.key else None
            return own.series(start, end) if own else self._series(other, start, end)

        fresh = {"kind": Kind.QUEUED, "state": State.WAITING, "plan": None, "prediction": None}
        others = [other for other in self._store.live() if other.key != job.key]
        after = [other.id or 0 for other in others if other.id in job.request.after and other.plan]
        jobs = [*others, job.with_values(fresh | {"request": replace(job.request, after=after)})]
        columns = self._place(jobs, series_of, machine, now, anew=False)
        return {"state": State.WAITING} | columns[job.key]

    def replan(self, machine: Capacity, now: float, missed: Job | None = None) -> None:
        with self._store.transaction():
            jobs, before = self._store.live(), json.loads(self._store.setting(_SETTING) or "{}")
            facts = self._facts(jobs, machine, before.get("at", now))
            cause = self._cause(before, facts, jobs, now)
            if not (cause or missed):
                return
            anew = bool(missed) or before.get("sites", []) != facts["sites"]
            anew = anew or _has_new_forecast(before, facts)
            kept = all(facts["jobs"].get(key) == was for key, was in before.get("jobs", {}).items())
            only_arrivals = kept and not anew and before.get("machine") == facts["machine"]
            only_arrivals = only_arrivals and len(facts["jobs"]) > len(before["jobs"])
            if missed:
                cause = f"job {missed.id} missed its window"
            # Read before planning: a forecast that arrives meanwhile must count as a change.
            facts = self._facts(jobs, machine, now)
            columns = self._place(jobs, self._series, machine, now, anew, only_arrivals)
            changes = [(job, columns[job.key]) for job in jobs if job.key in columns]
            if self._refuse_over_budget(changes, now):
                return self.replan(machine, now, missed)
            for job, values in changes:
                self._store.change(job, _explain(job, values, cause or "", now), **values)
            self._store.set_setting(_SETTING, json.dumps(facts))

    def _refuse_over_budget(self, changes: Sequence[tuple[Job, Columns]], now: float) -> bool:
        refused = False
        for job, values in changes:
            if not (job.prediction or job.is_underway) and (
                reason := budgets.refusal(job.with_values(values))
            ):
                ending = {"state": State.DONE, "outcome": Outcome.OVER_BUDGET, "finished_at": now}
                priced = values.get("prediction")
                self._store.change(job, reason, reason=reason, prediction=priced, **ending)
                refused = True
        return refused

    def _facts(self, jobs: Sequence[Job], machine: Capacity, at: float) -> dict[str, Any]:
        planned = [job for job in jobs if placement.is_plannable(job)]
        movable = (job for job in planned if job.state == State.WAITING or job.request.pausable)
        everywhere = moves.with_alternatives(list(movable))
        shared = (job for job in everywhere if not placement.has_own_figures(job))
        watched = {placement.figures_name(job): job for job in shared}
        return {
            "at": at,
            "machine": _digest(machine),
            "sites": choosing.facts(Sites(self._home), jobs),
            "forecasts": {name: self._forecast(job, at) for name, job in watched.items()},
            "jobs": {
                str(job.id): [job.attempt, job.held, job.forced, job.request.deadline]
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
    ) -> str | None:
        old, new = before.get("jobs", {}), facts["jobs"]
        for job_id, (attempt, held, forced, deadline) in new.items():
            if job_id not in old or old[job_id][0] != attempt:
                return f"job {job_id} arrived"
            if old[job_id][1:3] != [held, forced]:
                return f"job {job_id} was {'paused' if held else 'started'} by hand"
            if old[job_id][3] != deadline:
                return f"job {job_id} has a new window"
        if ended := old.keys() - new.keys():
            return f"job {min(ended, key=int)} ended"
        awaited = dependencies.awaited(jobs)
        for job in jobs:
            if (
                job.site == LOCAL  # a site keeps its own capacity
                and job.state == State.RUNNING
                and job.plan
                and job.plan.reserved[-1][1] <= now
            ):
                overran = time_worked_s(self._folder(job).run()) >= job.longest_s
                return f"job {job.id} {'outran its estimate' if overran else 'fell behind'}"
            unplanned = placement.is_plannable(job) and not (job.plan or job.held)
            if unplanned and all(o.plan and o.site == job.site for o in awaited.get(job.key, ())):
                return f"job {job.id} arrived"
        if new and before.get("machine") != facts["machine"]:
            return "the machine's capacity or hours changed"
        if new and before.get("sites", []) != facts["sites"]:
            return "a site's capacity or reach changed"
        return "the forecast changed" if _has_new_forecast(before, facts) else None


def _has_new_forecast(before: dict[str, Any], facts: dict[str, Any]) -> bool:
    known = before.get("forecasts", {})
    return any(known.get(name) != digest for name, digest in facts["forecasts"].items())


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def _explain(job: Job, values: Columns, cause: str, now: float) -> str | None:
    """A sentence for the job's history, unless the change is too small to mention."""
    old, new, reason = job.plan, values.get("plan"), values.get("reason", "")
    if old and values.get("site", job.site) != job.site:
        return f"Moved to {values['site']}, as {cause}. {reason}".strip()
    if not (old and new):
        return f"Planned. {reason}" if new and job.state == State.WAITING else reason or None
    cause = cause.replace(f"job {job.id} ", "it ")
    if job.state == State.WAITING:
        shift_s = new.segments[0][0] - (job.planned_start or now)
        what = f"Moved {units.duration(abs(shift_s))} {'later' if shift_s > 0 else 'earlier'}"
    else:
        shift_s = new.reserved[-1][1] - old.reserved[-1][1]
        what = f"Now planned to end within {units.duration(new.reserved[-1][1] - now)}"
    pauses = [start for start, _ in new.reserved[1:]]
    were = [start for start, _ in old.reserved[1:] if start > max(now, new.reserved[0][0])]
    moved = (abs(a - b) > job.leeway_s for a, b in zip(pauses, were, strict=False))
    if abs(shift_s) < job.leeway_s and not cause.startswith("it outran"):
        if len(pauses) != len(were) or any(moved):
            what = "Its pauses were planned anew"
        elif new.late == old.late:
            return None
    lateness = ""
    if new.late != old.late:
        lateness = f", and may now {'miss' if new.late else 'meet'} its deadline"
    return f"{what}{lateness}, as {cause}. {reason}".strip()
