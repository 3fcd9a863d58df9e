"""Plans, jobs and reports as readable text."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from ecosched.config import Config
from ecosched.data.grid import Grid
from ecosched.formats import units
from ecosched.formats.times import clock
from ecosched.reports.figures.account import Account
from ecosched.reports.figures.rates import Rates
from ecosched.reports.figures.view import JobView
from ecosched.reports.render.terminal import (
    as_text,
    chart,
    field,
    harmless,
    paragraph,
    remarks,
    table,
)
from ecosched.reports.sections import one_job
from ecosched.reports.sections.labels import id_ranges, params_text
from ecosched.reports.sections.one_job import prospect_facts, ranged, saving_line, usage_line
from ecosched.reports.sections.sites import facts, start_and_co2
from ecosched.reports.sections.sources import grid_line
from ecosched.reports.sections.wording import UNKNOWN
from ecosched.scheduler.jobs.job import Event, Job, State
from ecosched.scheduler.jobs.records import Offer

_MOST_SEGMENTS = 8


def _timetable(job: Job) -> list[str]:
    lines = []
    if job.spec.cron:
        following = f"; next {clock(job.next_tick)}" if job.next_tick else ""
        lines.append(field("Ticks", f"'{job.spec.cron}'{following}"))
    if job.sweep_id:
        lines.append(field("Sweep", f"{job.sweep_id}: {params_text(job)}"))
    if job.spec.priority:
        lines.append(field("Priority", str(job.spec.priority)))
    if job.spec.retries:
        lines.append(field("Retries", f"{job.retries_used} of {job.spec.retries} used"))
    if job.spec.after:
        lines.append(
            field("After", f"job{'s' * bool(job.spec.after[1:])} {id_ranges(job.spec.after)}")
        )
    segments = job.plan.segments if job.plan and job.state != State.DONE else []
    if len(segments) > 1 or (segments and job.state == State.PAUSED):
        pattern = "%a %H:%M" if segments[-1][1] - segments[0][0] > units.HOUR_S else "%H:%M:%S"
        shown = [f"{clock(a, pattern)} to {clock(b, pattern)}" for a, b in segments]
        more = [f"and {len(shown) - _MOST_SEGMENTS} more"] if shown[_MOST_SEGMENTS:] else []
        lines.append(field("Runs", "\n".join(shown[:_MOST_SEGMENTS] + more)))
    return lines


def _saving(view: JobView) -> list[str]:
    line = saving_line(view)
    return [field("CO2 saved" if view.actual else "Saving", line)] if line else []


def _prediction(view: JobView) -> list[str]:
    job = view.job
    if not (job.estimate and job.prediction):
        return []
    estimate, prediction = job.estimate, job.prediction
    told = partial(ranged, estimate)
    return [
        field("Duration", told(estimate.duration_s, estimate.duration_range_s, units.duration)),
        field("Energy", told(estimate.energy_kwh, estimate.energy_range_kwh, units.energy)),
        field("CO2", told(prediction.co2_g, prediction.co2_range_g, units.mass)),
        field("Basis", estimate.basis),
    ]


def _provenance(job: Job) -> list[str]:
    lines = [field("Pilot", usage_line(job.pilot))] if job.pilot else []
    lines += [field("Earlier", usage_line(usage)) for usage in job.earlier_runs]
    lines += _site_lines(job)
    return [*lines, field("Grid", f"{grid_line(job.source)}; PUE {job.pue:g}")]


def plan(view: JobView, grid: Grid, now: float) -> str:
    """What `submit` and `estimate` print. Warnings are left to the caller, for stderr."""
    job = view.job
    assert job.estimate
    lines = [paragraph(one_job.title(view)), *_prediction(view), *_provenance(job), ""]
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
            *_saving(JobView(replace(job, state=State.WAITING), None, [])),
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
        paragraph(one_job.title(view)),
        field("Command", harmless(shlex.join(job.spec.command))),
        field("Directory", harmless(job.captured.directory)),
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
        *(field(*fact) for fact in prospect_facts(view)),
        *_provenance(job),
        *_saving(view),
        "History",
    ]
    lines += [paragraph(e.text, clock(e.at, "  %d %b %H:%M:%S  "), 19) for e in events]
    return "\n".join(lines + remarks(view.warnings, view.notes))


def report(view: JobView) -> str:
    """The short form, for the end of a run."""
    return as_text(
        one_job.title(view), one_job.sections(Account(view, Rates(Config())), brief=True)
    )


def _site_row(job: Job, offer: Offer) -> list[str]:
    (start, co2_g), estimate = start_and_co2(job, offer), job.estimate_on(offer)
    flags = {"chosen": offer.site == job.site, "unreachable": offer.unreachable}
    return [
        f"  {offer.site}",
        offer.source.region or UNKNOWN,
        clock(start, "%a %H:%M") if start else UNKNOWN,
        units.duration(estimate.duration_s) if estimate else UNKNOWN,
        units.energy(estimate.energy_kwh) if estimate else UNKNOWN,
        UNKNOWN if co2_g is None else units.mass(co2_g + offer.send_co2_g),
        next((word for word, holds in (flags | {"late": offer.late}).items() if holds), ""),
    ]


def _site_lines(job: Job) -> list[str]:
    lines, siting = [field(*fact) for fact in facts(job)], job.siting
    if len(siting.offers) < 2 or not job.estimate:
        return lines
    header = ["  Site", "Region", "Start", "Duration", "Energy", "CO2", ""]
    lines += [table(header, [_site_row(job, offer) for offer in siting.offers])]
    piloted = [offer.site for offer in siting.offers if offer.piloted]
    if not piloted:
        lines.append(field("Assumes", "The same duration and power on every site."))
    elif len(piloted) < len(siting.offers):
        hint = "" if job.spec.pilot_each else " --pilot-each measures each site."
        assumed = f"The same speed and power on every site as in the pilot on {piloted[-1]}."
        lines.append(field("Assumes", assumed + hint))
    return lines
