"""Planning one stored job among the others, and pricing its estimate there."""

from collections.abc import Iterator, Sequence
from typing import Any

from ecosched.data.grid import Grid
from ecosched.data.series import Series
from ecosched.scheduler import planner
from ecosched.scheduler.jobs import Job, Kind, State
from ecosched.scheduler.planner import Ask, Booking, Machine, Plan
from ecosched.scheduler.records import Estimate, Prediction


def _bookings(jobs: Sequence[Job], now: float) -> Iterator[Booking]:
    for job in jobs:
        if job.state == State.RUNNING and job.started_at:
            start = job.started_at
        elif job.state == State.WAITING and job.planned_start and job.kind != Kind.ESTIMATE:
            start = max(job.planned_start, now)
        else:
            continue
        if job.longest_s and start + job.longest_s > now:
            yield Booking(start, start + job.longest_s + planner.LAUNCH_S, job.cpus, job.gpus)


def _predict(estimate: Estimate, series: Series, start: float, queued_at: float) -> Prediction:
    def co2_g(energy_kwh: float, begin: float, duration_s: float) -> float:
        return energy_kwh * series.mean(begin, begin + duration_s)

    likely_g = co2_g(estimate.energy_kwh, start, estimate.duration_s)
    ends = zip(estimate.energy_range_kwh, estimate.duration_range_s, strict=True)
    figures_g = [likely_g, *(co2_g(kwh, start, duration_s) for kwh, duration_s in ends)]
    run_now_g = co2_g(estimate.energy_kwh, queued_at, estimate.duration_s)
    return Prediction(likely_g, (min(figures_g), max(figures_g)), run_now_g)


def place(
    job: Job, grid: Grid, others: Sequence[Job], machine: Machine, now: float
) -> dict[str, Any]:
    """The columns that put a job in its window."""
    request, estimate = job.request, job.estimate
    earliest = max(now, request.not_before or now)
    if estimate is None:
        reason = "It has no estimate, so it starts as soon as it can."
        return {"state": State.WAITING, "planned_start": earliest, "reason": reason}
    deadline = job.deadline or earliest + job.longest_s + planner.DEFAULT_SLACK_S
    series = grid.series(job.queued_at, max(deadline, earliest + job.longest_s))
    ask = Ask(
        estimate.duration_s,
        job.longest_s,
        earliest,
        deadline,
        job.cpus,
        job.gpus,
        request.min_saving_pct,
    )
    bookings = list(_bookings([other for other in others if other.key != job.key], now))
    if request.now:
        late = planner.plan(ask, series, machine, []).warning
        plan = Plan(now, "You asked for no delay.", warning=late)
    else:
        plan = planner.plan(ask, series, machine, bookings)
    held_back = plan.start == request.not_before
    reason = "It starts as early as --not-before allows. " * held_back + plan.reason
    warnings = [plan.warning] if plan.warning else []
    if not series.covers(plan.start, plan.start + estimate.duration_s):
        warnings.append(
            "The intensity file does not cover the whole window; its nearest value is held."
        )
    return {
        "state": State.WAITING,
        "deadline": deadline,
        "planned_start": plan.start,
        "crowded": plan.crowded,
        "reason": reason,
        "warnings": list(dict.fromkeys(job.warnings + warnings)),
        "prediction": job.prediction or _predict(estimate, series, plan.start, job.queued_at),
    }
