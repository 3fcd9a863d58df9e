"""Planning the stored jobs together, and the columns that record each one's place."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ecosched.data.series import Series
from ecosched.errors import EcoschedError
from ecosched.scheduler.jobs import dependencies
from ecosched.scheduler.jobs.folder import JobFolder
from ecosched.scheduler.jobs.job import Job, Kind, State
from ecosched.scheduler.jobs.records import LOCAL, Capacity, Estimate, Plan, Prediction
from ecosched.scheduler.planning import asks
from ecosched.scheduler.planning.model import Ask, Needs, Placement, Span
from ecosched.scheduler.planning.planner import plan_queue

Columns = dict[str, Any]
SeriesOf = Callable[[Job, float, float], Series]
HELD_BACK = "It starts as early as --not-before allows. "
_SAME_S = 1e-3
_LONG_QUEUE = 100
_UNCOVERED = "The intensity file does not cover the whole window; its nearest value is held."


def has_own_figures(job: Job) -> bool:
    """They were copied at submission, and never change."""
    return job.source.kind in ("file", "history")


def figures_name(job: Job) -> str:
    """The same for jobs that are priced alike."""
    if has_own_figures(job):
        return job.key
    source = job.source
    service = (source.service, source.area) if source.kind == "live" else None
    return f"{source.kind} {source.region} {source.basis} {source.flat_g_per_kwh} {service}"


def is_plannable(job: Job) -> bool:
    return job.kind == Kind.QUEUED and job.state != State.PILOTING and bool(job.estimate)


def place_all(
    jobs: Sequence[Job],
    folder_of: Callable[[Job], JobFolder],
    series_of: SeriesOf,
    machine: Capacity,
    now: float,
    site: str = LOCAL,
    only_arrivals: bool = False,
) -> dict[str, Columns]:
    """By key, the columns that change. `jobs` are the unfinished ones, in order of arrival.

    After `only_arrivals`, a long queue's waiting jobs move to make room, but seek no better place.
    """
    columns: dict[str, Columns] = {}
    planned: dict[str, Job] = {}
    awaited = dependencies.awaited(jobs)
    for job in jobs:
        if job.site != site or not is_plannable(job) or job.held:
            continue
        after = [planned.get(other.key, other) for other in awaited.get(job.key, ())]
        if unknown := [other for other in after if other.key not in planned]:
            reason = f"It waits for job {unknown[0].id}, whose end is not known yet."
            if job.plan or job.reason != reason:
                columns[job.key] = {"plan": None, "planned_start": None, "reason": reason}
        elif job.deadline:
            planned[job.key] = job
        else:
            columns[job.key] = {"deadline": asks.default_deadline(job, after, machine, now)}
            planned[job.key] = job.with_values(columns[job.key])

    figures, missing = _figures(list(planned.values()), series_of, now)
    asked = [
        asks.ask_for(job, folder_of(job), figures[key], awaited.get(key, ()), machine, now)
        for key, job in planned.items()
    ]
    stands = only_arrivals and len(planned) > _LONG_QUEUE
    previous: dict[Hashable, Placement] = {
        key: Placement(
            plan.segments,
            plan.reserved,
            job.reason,
            plan.late,
            plan.crowded,
            stands=stands and job.state == State.WAITING,
        )
        for key, job in planned.items()
        if (plan := job.plan)
    }
    capacity = Needs(machine.cpus, len(machine.gpus), machine.memory_gb)
    placements = plan_queue(asked, now, capacity, machine.hours, previous)
    for ask, (key, job) in zip(asked, planned.items(), strict=True):
        if changed := _columns(job, ask, placements[key], missing.get(key), now):
            columns[key] = columns.get(key, {}) | changed
            if "prediction" in changed and job.source.service:
                folder_of(job).keep_forecast(ask.series)
    return columns


def _figures(
    jobs: list[Job], series_of: SeriesOf, now: float
) -> tuple[dict[str, Series], dict[str, str]]:
    """By key, each job's intensity, and the cause where it has none. Each source is asked once."""
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        groups.setdefault(figures_name(job), []).append(job)
    figures: dict[str, Series] = {}
    missing: dict[str, str] = {}
    for group in groups.values():
        start = min(now, *(job.queued_at for job in group))
        end = max(
            max(job.deadline or now, max(now, job.request.not_before or now) + job.longest_s)
            for job in group
        )
        try:
            series = series_of(group[0], start, end)
        except EcoschedError as error:  # its figures are gone; the job still has to run
            series = Series([start, end + 1], [1.0])
            missing |= {job.key: error.cause for job in group}
        figures |= {job.key: series for job in group}
    return figures, missing


def _same(old: Sequence[Span], new: Sequence[Span]) -> bool:
    pairs = zip(old, new, strict=False)
    return len(old) == len(new) and all(
        abs(a - c) + abs(b - d) < _SAME_S for (a, b), (c, d) in pairs
    )


def _columns(job: Job, ask: Ask, placed: Placement, missing: str | None, now: float) -> Columns:
    old, waits = job.plan, job.state == State.WAITING
    if (
        old
        and old.late == placed.late
        and _same(asks.ahead(old.reserved, now), placed.reserved)
        and (not waits or job.planned_start == old.segments[0][0])
    ):
        return {}
    priced = None
    if waits and job.estimate and not missing:
        priced = _predict(job.estimate, ask, placed, job.queued_at)
    plan = Plan(
        placed.segments, placed.reserved, placed.late, placed.crowded, placed.warning, priced
    )
    columns: Columns = {"plan": plan}
    if waits:
        held_back = placed.start == job.request.not_before
        reason = HELD_BACK * held_back + placed.reason.removeprefix(HELD_BACK)
        columns |= {"planned_start": placed.start, "reason": missing or reason}
    elif ask.pausing and not (job.forced or job.request.now):
        columns["reason"] = placed.reason
    if priced and not job.prediction:
        columns["prediction"] = priced
        if not ask.series.covers(placed.start, placed.segments[-1][1]):
            columns["warnings"] = list(dict.fromkeys([*job.warnings, _UNCOVERED]))
    return columns


def _predict(estimate: Estimate, ask: Ask, placed: Placement, queued_at: float) -> Prediction:
    def co2_g(energy_kwh: float, begin: float, duration_s: float) -> float:
        return energy_kwh * ask.series.mean(begin, begin + duration_s)

    if len(placed.segments) > 1:
        likely_g = placed.co2_g
        ends_g = [likely_g * kwh / (estimate.energy_kwh or 1) for kwh in estimate.energy_range_kwh]
    else:
        likely_g = co2_g(estimate.energy_kwh, placed.start, estimate.duration_s)
        ends = zip(estimate.energy_range_kwh, estimate.duration_range_s, strict=True)
        ends_g = [co2_g(kwh, placed.start, duration_s) for kwh, duration_s in ends]
    run_now_g = co2_g(estimate.energy_kwh, queued_at, estimate.duration_s)
    return Prediction(likely_g, (min(likely_g, *ends_g), max(likely_g, *ends_g)), run_now_g)
