"""Planning the jobs of one site together."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from ecosched.data.series import Series, Span
from ecosched.errors import EcoschedError
from ecosched.scheduler.jobs import dependencies
from ecosched.scheduler.jobs.folder import JobFolder
from ecosched.scheduler.jobs.job import Job, Kind, State
from ecosched.scheduler.jobs.records import Estimate, Hurry, Plan, Prediction
from ecosched.scheduler.planning import asks, others
from ecosched.scheduler.planning.horizon import LONG_QUEUE
from ecosched.scheduler.planning.model import Ask, Capacity, Needs, Placement, ahead
from ecosched.scheduler.planning.planner import plan_queue
from ecosched.system.home import Home

SeriesOf = Callable[[Job, float, float], Series]
_SAME_S = 1e-3
_UNCOVERED = "The intensity file does not cover the whole window; its nearest value is held."


def figures_name(job: Job) -> str:
    """The same for jobs that are priced alike."""
    if job.source.is_users_rows:
        return f"{job.sweep_id} {job.site}" if job.sweep_id else job.key
    source = job.source
    service = (source.service, source.area) if source.kind == "live" else None
    return f"{source.kind} {source.region} {source.basis} {source.flat_g_per_kwh} {service}"


def is_plannable(job: Job) -> bool:
    return job.kind == Kind.QUEUED and job.state != State.PILOTING and bool(job.estimate)


def place_all(
    home: Home,
    jobs: Sequence[Job],
    site: str,
    capacity: Capacity,
    series_of: SeriesOf,
    now: float,
    only_arrivals: bool = False,
) -> dict[str, Job]:
    """By key, the jobs whose place changes. `jobs` are the unfinished ones, in order of arrival.

    After `only_arrivals`, a long queue's waiting jobs move to make room, but seek no better place.
    """
    changed: dict[str, Job] = {}
    planned: dict[str, Job] = {}
    awaited = dependencies.awaited(jobs)
    jobs = [job for job in jobs if job.site == site and is_plannable(job) and not job.held]
    for key, before in dependencies.turns(jobs).items():
        awaited[key] = [*awaited.get(key, ()), before]
    for job in jobs:
        after = [planned.get(other.key, other) for other in awaited.get(job.key, ())]
        if unknown := [other for other in after if other.key not in planned]:
            why = "which is held or paused" if unknown[0].held else "whose end is not known yet"
            reason = f"It waits for job {unknown[0].id}, {why}."
            if (waiting := replace(job, plan=None, planned_start=None, reason=reason)) != job:
                changed[job.key] = waiting
        elif job.deadline:
            planned[job.key] = job
        else:
            deadline = asks.default_deadline(job, after, capacity, now)
            planned[job.key] = changed[job.key] = replace(job, deadline=deadline)

    figures, missing = _figures(list(planned.values()), series_of, now)
    asked = [
        asks.ask_for(job, JobFolder(home, job), figures[key], awaited.get(key, ()), capacity, now)
        for key, job in planned.items()
    ]
    stands = only_arrivals and len(planned) > LONG_QUEUE
    previous: dict[Hashable, Placement] = {
        key: Placement(
            plan.segments,
            plan.reserved,
            plan.why,
            plan.late,
            plan.crowded,
            stands=stands and job.state == State.WAITING,
        )
        for key, job in planned.items()
        if (plan := job.plan)
    }
    taken = others.taken(list(planned.values()), asked, previous, now, capacity)
    placements = plan_queue([*taken, *asked], now, Needs(*capacity[:3]), capacity.hours, previous)
    users = ", ".join(sorted({each.user for each in capacity.others})) if taken else ""
    theirs = f" Part of the machine is reserved by {users}."
    for ask, (key, job) in zip(asked, planned.items(), strict=True):
        if users and placements[key].crowded and not placements[key].reason.endswith(theirs):
            placements[key].reason += theirs
        if placed := _placed(job, ask, placements[key], missing.get(key), now):
            changed[key] = placed
            if placed.prediction and not job.prediction and job.source.service:
                JobFolder(home, job).keep_forecast(ask.series)
    return changed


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
            max(
                job.deadline or now,
                max(now, job.next_tick or job.not_before or now) + job.longest_s,
            )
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


def _placed(job: Job, ask: Ask, placed: Placement, missing: str | None, now: float) -> Job | None:
    """None if its plan stands."""
    old, waits = job.plan, job.state == State.WAITING
    if (
        old
        and old.late == placed.late
        and _same(ahead(old.reserved, now), placed.reserved)
        and (not waits or job.planned_start == old.segments[0][0])
    ):
        return None
    priced, why = None, missing or placed.reason
    if waits and job.estimate and not missing:
        priced = _predict(job.estimate, ask, placed, job.queued_at)
    stays = old and abs(old.segments[0][0] - placed.start) < job.leeway_s
    promised_at = old.promised_at if old and stays else now
    flags = placed.late, placed.crowded, placed.warning
    job = replace(
        job, plan=Plan(placed.segments, placed.reserved, *flags, priced, why, promised_at)
    )
    if waits:
        held_back = "It starts as early as --not-before allows. " * (placed.start == job.not_before)
        job = replace(job, planned_start=placed.start, reason=missing or held_back + why)
    elif ask.pausing and job.hurry == Hurry.NONE:
        job = replace(job, reason=placed.reason)
    if priced and not job.prediction:
        covered = ask.series.covers(placed.start, placed.segments[-1][1])
        job = replace(job, prediction=priced, warnings=job.warnings + (_UNCOVERED,) * (not covered))
    return job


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
