"""Plans, jobs and reports as readable text."""

import shlex
from collections.abc import Sequence
from itertools import pairwise

from ecosched import units
from ecosched.config import Config
from ecosched.data.grid import Grid
from ecosched.reports import one_job, sites
from ecosched.reports.account import Account
from ecosched.reports.chart import chart
from ecosched.reports.layout import clock, field, harmless, paragraph, table
from ecosched.reports.one_job import outlook_facts, ranged, saving_line, usage_line
from ecosched.reports.rates import Rates
from ecosched.reports.sections import UNKNOWN, as_text, shown
from ecosched.reports.sources import grid_line
from ecosched.reports.view import JobView, status_of
from ecosched.scheduler.jobs import Event, Job, Kind, State

_MOST_SEGMENTS = 8


def standing(job: Job, now: float) -> str:
    """Where a job stands after a command."""
    if job.state == State.DONE:
        text = "was removed" if job.kind == Kind.SCHEDULE else f"has ended: {job.outcome}"
    elif job.state == State.RUNNING and (job.held or job.checkpointing):
        text = "is saving its state" if job.checkpointing else "will pause after its current step"
    elif job.state == State.PAUSED and not job.held:
        text = "resumes as soon as a slot is free"
    elif job.slot or job.held:
        text = f"is {job.state}"
    elif job.planned_start and job.planned_start > now:
        text = f"will start {clock(job.planned_start)}"
    else:
        text = "waits for " + ("the jobs before it" if job.request.after else "a free slot")
    return paragraph(f"{_noun(job)} {job.id} {text}.")


def _noun(job: Job) -> str:
    return "Schedule" if job.kind == Kind.SCHEDULE else "Job"


def _timetable(job: Job) -> list[str]:
    lines = []
    if job.request.recurrence:
        following = f"; next {clock(job.next_tick)}" if job.next_tick else ""
        lines.append(field("Ticks", f"'{job.request.recurrence.expression}'{following}"))
    if job.request.after:
        lines.append(field("After", ", ".join(f"job {job_id}" for job_id in job.request.after)))
    segments = job.plan.segments if job.plan and job.state != State.DONE else []
    if len(segments) > 1 or (segments and job.state == State.PAUSED):
        pattern = "%a %H:%M" if segments[-1][1] - segments[0][0] > units.HOUR_S else "%H:%M:%S"
        shown = [f"{clock(a, pattern)} to {clock(b, pattern)}" for a, b in segments]
        more = [f"and {len(shown) - _MOST_SEGMENTS} more"] if shown[_MOST_SEGMENTS:] else []
        lines.append(field("Runs", "\n".join(shown[:_MOST_SEGMENTS] + more)))
    return lines


def _title(job: Job) -> str:
    if job.kind == Kind.ESTIMATE:
        return f"Estimate for {harmless(job.name)}" if job.request.command else "Estimate"
    return f"{_noun(job)} {job.id}, {harmless(job.name)}: {status_of(job)}"


def _saving(view: JobView) -> list[str]:
    line = saving_line(view)
    return [field("CO2 saved" if view.actual else "Saving", line)] if line else []


def _prediction(view: JobView) -> list[str]:
    job = view.job
    if not (job.estimate and job.prediction):
        return []
    estimate, prediction = job.estimate, job.prediction
    return [
        field("Duration", ranged(estimate.duration_s, estimate.duration_range_s, units.duration)),
        field("Energy", ranged(estimate.energy_kwh, estimate.energy_range_kwh, units.energy)),
        field("CO2", ranged(prediction.co2_g, prediction.co2_range_g, units.mass)),
        field("Basis", estimate.basis),
    ]


def _provenance(job: Job) -> list[str]:
    lines = [field("Pilot", usage_line(job.pilot))] if job.pilot else []
    lines += [field("Earlier", usage_line(usage)) for usage in job.earlier_runs]
    lines += sites.lines(job)
    return [*lines, field("Grid", f"{grid_line(job.source)}; PUE {job.request.pue:g}")]


def remarks(warnings: Sequence[str], notes: Sequence[str]) -> list[str]:
    lines = [paragraph(warning, "Warning: ", 2) for warning in warnings]
    return lines + [paragraph(note, "Note: ", 2) for note in notes]


def plan(view: JobView, grid: Grid, now: float) -> str:
    """What `submit` and `estimate` print. Warnings are left to the caller, for stderr."""
    job = view.job
    assert job.estimate
    lines = [paragraph(_title(job)), *_prediction(view), *_provenance(job), ""]
    if not (job.planned_start and job.deadline and job.plan):
        return "\n".join([*lines, field("Why", job.reason), *remarks([], view.notes)])
    start, end = job.planned_start, job.plan.segments[-1][1]
    if job.source.flat_g_per_kwh is None:
        first, last = min(job.next_tick or now, start), max(job.deadline, end)
        if grid.rows:
            last = max(min(last, grid.rows.end), end)
        rests = [(before[1], after[0]) for before, after in pairwise(job.plan.segments)]
        lines += [chart(grid.series(first, last), first, last, (start, end), rests), ""]
    wait = f"in {units.duration(start - now)}" if start - now >= 0.5 else "now"
    return "\n".join(
        [
            *lines,
            field("Start", f"{wait}, {clock(start)}"),
            *_timetable(job),
            field("Deadline", clock(job.deadline)),
            field("Why", job.reason),
            *_saving(JobView(job.with_values({"state": State.WAITING}), None, [])),
            *remarks([], view.notes),
        ]
    )


def details(view: JobView, events: Sequence[Event]) -> str:
    job = view.job
    moments = {
        "Submitted": job.submitted_at,
        "Planned": job.planned_start,
        "Started": job.started_at,
        "Finished": job.finished_at,
        "Deadline": job.deadline,
    }
    memory = f", {units.size(job.memory_gb * 1e9)}" if job.memory_gb else ""
    lines = [
        paragraph(_title(job)),
        field("Command", harmless(shlex.join(job.request.command))),
        field("Directory", harmless(job.request.directory)),
        field("Needs", f"{job.cpus} CPU, {job.gpus} GPU{memory}"),
        *(field(label, clock(moment)) for label, moment in moments.items() if moment),
        *_timetable(job),
        field("Why", job.reason),
    ]
    if predicted := _prediction(view):
        lines += ["Predicted", *predicted]
    lines += ["Run"]
    lines += (
        [field("Used" if job.state == State.DONE else "So far", usage_line(view.actual))]
        if view.actual
        else []
    )
    lines += [
        *(field(*fact) for fact in outlook_facts(view)),
        *_provenance(job),
        *_saving(view),
        "History",
    ]
    lines += [paragraph(e.text, clock(e.at, "  %d %b %H:%M:%S  "), 19) for e in events]
    return "\n".join(lines + remarks(view.warnings, view.notes))


def report(view: JobView) -> str:
    """The short form, for the end of a run."""
    return as_text(_title(view.job), one_job.sections(Account(view, Rates(Config())), brief=True))


def queue(views: Sequence[JobView], now: float) -> str:
    rows = []
    for view in views:
        job, start = view.job, view.job.started_at or view.job.planned_start
        when = shown(start, lambda moment: clock(moment, "%a %d %b %H:%M"))
        if job.state == State.DONE:
            actual = view.actual
            when = when if actual else UNKNOWN
            duration = shown(actual.duration_s if actual else None, units.duration)
            co2 = shown(actual.co2_g if actual else None, units.mass)
        else:
            if job.request.after and not (job.slot or job.planned_start):
                when = f"after job {job.request.after[-1]}"
            elif not (job.slot or job.started_at) and (job.planned_start or 0) <= now:
                when = "next free slot"
            duration = shown(
                job.estimate.duration_s if job.estimate else None, lambda s: f"~{units.duration(s)}"
            )
            co2 = shown(job.expected.co2_g if job.expected else None, lambda g: f"~{units.mass(g)}")
        state = status_of(job)
        if ahead := view.outlook:
            state += "" if ahead.share_done is None else f" {int(100 * ahead.share_done)}%"
            duration = shown(ahead.left_s, lambda s: f"~{units.duration(s)} left")
        rows.append([str(job.id), job.name, sites.state(job, state), when, duration, co2])
    return table(["ID", "Name", "State", "Start", "Duration", "CO2"], rows, may_wrap=1)
