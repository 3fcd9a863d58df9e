"""A job with everything that a report on it needs."""

import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ecosched.formats import units
from ecosched.formats.numbers import ROUNDING
from ecosched.scheduler.accounting.attempts import whole_usage
from ecosched.scheduler.accounting.pricing import Prospect, price_run, prospect
from ecosched.scheduler.accounting.samples import MOST_SAMPLES
from ecosched.scheduler.backends.gpus import present
from ecosched.scheduler.backends.registry import Backends
from ecosched.scheduler.jobs.folder import JobFolder
from ecosched.scheduler.jobs.job import Job, Kind, Outcome, State
from ecosched.scheduler.jobs.records import LOCAL, Usage
from ecosched.system.home import Home, user_name


def without_rounding(difference_g: float, of_g: float) -> float:
    """Or a flat grid would show a tiny saving or loss."""
    return 0.0 if abs(difference_g) <= ROUNDING * of_g else difference_g


def moment_of(job: Job) -> float:
    """The moment by which filters and trends place a job."""
    return job.started_at or job.submitted_at


def user_of(job: Job) -> str | None:
    """Jobs from before users were recorded are this queue's owner's."""
    return job.captured.user or (None if job.kind == Kind.IMPORTED else user_name(os.getuid()))


def status_of(job: Job) -> str:
    if job.held and job.state in (State.WAITING, State.PILOTING):
        return "held"
    if job.kind == Kind.SCHEDULE and job.state == State.WAITING:
        return "recurring"
    if job.state == State.PILOTING and (
        job.awaits_sweep or (job.spec.after and not job.active_run)
    ):
        return State.WAITING
    return "imported" if job.kind == Kind.IMPORTED else job.outcome or job.state


def _outgrown(job: Job, ahead: Prospect) -> list[str]:
    if (late_s := ahead.overshoot_s(job, time.time())) > 0:
        how = f"about {units.duration(late_s)}" if ahead.left_s else "some time"
        return [f"Its deadline is in danger: at this pace it ends {how} after it."]
    if job.estimate and job.deadline and not (ahead.left_s or ahead.estimate):
        return ["It has run longer than its estimate, so it may miss its deadline."]
    return []


@dataclass(frozen=True)
class JobView:
    job: Job
    actual: Usage | None  # so far, for a running job
    warnings: list[str]
    prospect: Prospect | None = None  # while it runs
    home: Home | None = None
    waits_for: Sequence[int] = ()  # unfinished jobs
    edits: Sequence[str] = ()  # those of its warnings that a list shows too

    @classmethod
    def of(
        cls,
        home: Home,
        job: Job,
        backends: Backends | None = None,
        most_samples: int = MOST_SAMPLES,
    ) -> "JobView":
        """With `backends` it checks what a waiting job would meet: too slow for a long list."""
        actual, warnings, ahead = job.actual, job.all_warnings, None
        if job.state in (State.RUNNING, State.PAUSED):
            folder = JobFolder(home, job)
            actual, _ = price_run(job, folder, folder.run(), most_samples)
            ahead = prospect(job, folder.run())
            warnings += _outgrown(job, ahead)
        elif job.state == State.WAITING and backends:
            here = backends.local.gpus if job.gpus and job.site == LOCAL else None
            if here is not None and job.gpus > len(present(job, {g.uuid for g in here})):
                warnings.append("The GPUs it was submitted with are absent; it waits for them.")
        if actual and job.deadline and (job.finished_at or 0) > job.deadline:
            late = units.duration((job.finished_at or 0) - job.deadline)
            warnings.append(f"It ended {late} after its deadline.")
        waits = job.state in (State.PILOTING, State.WAITING)
        edits = JobFolder(home, job).edit_warnings(listing=not backends) if waits else []
        return cls(job, actual, warnings + edits, ahead, home, edits=edits)

    @property
    def folder(self) -> JobFolder | None:
        stored = self.job.kind != Kind.IMPORTED
        return JobFolder(self.home, self.job) if self.home and stored else None

    @property
    def status(self) -> str:
        return status_of(self.job)

    @property
    def gpus(self) -> int:
        """Those that the run reserved or used. A foreground run reserves only what it asks for."""
        job = self.job
        reserved = job.gpus if job.kind == Kind.QUEUED else job.spec.gpus or 0
        return max(reserved, self.actual.gpus_used if self.actual else 0)

    @property
    def gpu_hours(self) -> float | None:
        return self.gpus * self.actual.duration_s / units.HOUR_S if self.actual else None

    @property
    def whole(self) -> Usage | None:
        """What a prediction is judged by: a job that resumed has all its attempts in it."""
        return self.actual if self.partial else whole_usage(self.job)

    @property
    def partial(self) -> bool:
        return self.job.outcome != Outcome.SUCCEEDED

    @property
    def notes(self) -> list[str]:
        usage = self.actual or self.job.pilot
        return self.job.source.notes + (usage.notes if usage else [])

    @property
    def _compared(self) -> tuple[float | None, float | None]:
        """Emissions when started at submission, and as scheduled: actual once there is a run."""
        if self.actual:
            return self.actual.run_now_co2_g, self.actual.co2_g
        if (expected := self.job.expected) and self.job.state != State.DONE:
            return expected.run_now_co2_g, expected.co2_g
        return None, None

    @property
    def run_now_co2_g(self) -> float | None:
        return self._compared[0]

    @property
    def saved_co2_g(self) -> float | None:
        run_now_g, scheduled_g = self._compared
        pilot_g = self.job.pilot.co2_g if self.job.pilot else 0.0
        if run_now_g is None or scheduled_g is None or pilot_g is None:
            return None
        return run_now_g - scheduled_g - pilot_g - self.moving_cost_g

    @property
    def moving_cost_g(self) -> float:
        """Starting at once on the same site would have sent the same files."""
        return self.job.transfer.co2_g if self.job.first_site != self.job.site else 0.0

    @property
    def saved_by_moving_g(self) -> float | None:
        """Starting at once where it ran, against doing so on its first site."""
        if self.saved_co2_g is None or self.run_now_co2_g is None:
            return None
        if self.job.first_site == self.job.site:
            return 0.0
        priced = self.actual or self.job.expected
        there_g = priced.run_now_there_co2_g if priced else None
        return None if there_g is None else self.run_now_co2_g - there_g - self.moving_cost_g

    @property
    def saved_by_waiting_g(self) -> float | None:
        """The rest of the saving, so net of the pilot and of pauses."""
        saved_g, by_moving_g = self.saved_co2_g, self.saved_by_moving_g
        return None if saved_g is None or by_moving_g is None else saved_g - by_moving_g

    def error_pct(self) -> dict[str, float | None] | None:
        """How far each prediction was above what a whole run used."""
        if self.partial or not (self.job.estimate and self.job.prediction and self.job.actual):
            return None
        return {figure.key: figure.error_pct for figure in figures(self)}


def known_sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


@dataclass(frozen=True)
class Figure:
    key: str
    label: str
    as_text: Callable[[float], str]
    predicted: float | None
    bounds: tuple[float, float] | None  # None where the prediction was a single value
    actual: float | None

    @property
    def error_pct(self) -> float | None:
        known = self.predicted is not None and self.actual
        return 100 * ((self.predicted or 0) / (self.actual or 1) - 1) if known else None

    @property
    def held(self) -> bool | None:
        if self.bounds is None or self.actual is None:
            return None
        return self.bounds[0] <= self.actual <= self.bounds[1]


def _as_range(ends: tuple[float, float] | None) -> tuple[float, float] | None:
    return ends if ends and not math.isclose(*ends) else None


def figures(view: JobView) -> list[Figure]:
    estimate, prediction, actual = view.job.estimate, view.job.prediction, view.whole
    unknown = None, None
    duration = (estimate.duration_s, estimate.duration_range_s) if estimate else unknown
    energy = (estimate.energy_kwh, estimate.energy_range_kwh) if estimate else unknown
    co2 = (prediction.co2_g, prediction.co2_range_g) if prediction else unknown
    rows = (
        ("duration", "Duration", units.duration, duration, actual.duration_s if actual else None),
        ("energy", "Energy", units.energy, energy, actual.energy_kwh if actual else None),
        ("co2", "CO2", units.mass, co2, actual.co2_g if actual else None),
    )
    return [
        Figure(key, label, as_text, likely, _as_range(ends), used)
        for key, label, as_text, (likely, ends), used in rows
    ]
