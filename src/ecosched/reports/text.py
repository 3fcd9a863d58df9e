"""Plans, jobs and reports as readable text."""

import shlex
from collections.abc import Callable, Sequence
from itertools import pairwise

from ecosched import units
from ecosched.data.grid import Grid
from ecosched.reports.chart import chart
from ecosched.reports.documents import totals
from ecosched.reports.layout import clock, field, harmless, paragraph, table
from ecosched.reports.sources import caveats, grid_line, summable
from ecosched.reports.view import JobView
from ecosched.scheduler.jobs import Event, Job, Kind, State
from ecosched.scheduler.outlook import Outlook
from ecosched.scheduler.records import Usage

_UNKNOWN = "-"
_MOST_SEGMENTS = 8


def _shown(value: float | None, as_text: Callable[[float], str]) -> str:
    return _UNKNOWN if value is None else as_text(value)


def _ranged(value: float, bounds: tuple[float, float], as_text: Callable[[float], str]) -> str:
    low, high = map(as_text, bounds)
    return as_text(value) if low == high else f"{as_text(value)} ({low} to {high})"


def _usage(usage: Usage) -> str:
    co2 = _shown(usage.co2_g, units.mass)
    return f"{units.duration(usage.duration_s)}, {units.energy(usage.energy_kwh)}, {co2} CO2"


def status(job: Job) -> str:
    if job.kind == Kind.SCHEDULE and job.state == State.WAITING:
        return "recurring"
    return job.outcome or job.state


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
    return f"{_noun(job)} {job.id}, {harmless(job.name)}: {status(job)}"


def _saving(view: JobView) -> list[str]:
    saved_g, run_now_g = view.saved_co2_g, view.run_now_co2_g
    if saved_g is None or run_now_g is None or view.job.kind in (Kind.FOREGROUND, Kind.TRACKED):
        return []
    saved_g = 0.0 if abs(saved_g) < 1e-9 * run_now_g else saved_g
    share = f" ({saved_g / run_now_g:.1%})" if run_now_g else ""
    net = ", net of the pilot" if view.job.pilot else ""
    label, against = ("CO2 saved", "at submission") if view.actual else ("Saving", "now")
    against = "at its tick" if view.job.kind == Kind.SCHEDULE else against
    text = f"{units.mass(saved_g)}{share} against starting {against} ({units.mass(run_now_g)}){net}"
    return [field(label, text)]


def _prediction(view: JobView) -> list[str]:
    job = view.job
    if not (job.estimate and job.prediction):
        return []
    estimate, prediction = job.estimate, job.prediction
    return [
        field("Duration", _ranged(estimate.duration_s, estimate.duration_range_s, units.duration)),
        field("Energy", _ranged(estimate.energy_kwh, estimate.energy_range_kwh, units.energy)),
        field("CO2", _ranged(prediction.co2_g, prediction.co2_range_g, units.mass)),
        field("Basis", estimate.basis),
    ]


def _outlook(ahead: Outlook | None) -> list[str]:
    lines = []
    if ahead and ahead.progress:
        left = f", about {units.duration(ahead.left_s)} left" if ahead.left_s else ""
        lines.append(field("Progress", ahead.progress.describe() + left))
    if ahead and (now := ahead.estimate):
        duration = _ranged(now.duration_s, now.duration_range_s, units.duration)
        energy = _ranged(now.energy_kwh, now.energy_range_kwh, units.energy)
        lines.append(field("Expected", f"{duration} in all, {energy}"))
    return lines


def _provenance(job: Job) -> list[str]:
    lines = [field("Pilot", _usage(job.pilot))] if job.pilot else []
    lines += [field("Earlier", _usage(usage)) for usage in job.earlier_runs]
    return [*lines, field("Grid", f"{grid_line(job.source)}; PUE {job.request.pue:g}")]


def remarks(warnings: Sequence[str], notes: Sequence[str]) -> list[str]:
    lines = [paragraph(warning, "Warning: ", 2) for warning in warnings]
    return lines + [paragraph(note, "Note: ", 2) for note in notes]


def plan(view: JobView, grid: Grid, now: float) -> str:
    """What `submit` and `estimate` print. Warnings are left to the caller, for stderr."""
    job = view.job
    assert job.estimate
    lines = [_title(job), *_prediction(view), *_provenance(job), ""]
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
        _title(job),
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
        [field("Used" if job.state == State.DONE else "So far", _usage(view.actual))]
        if view.actual
        else []
    )
    lines += [*_outlook(view.outlook), *_provenance(job), *_saving(view), "History"]
    lines += [paragraph(e.text, clock(e.at, "  %d %b %H:%M:%S  "), 19) for e in events]
    return "\n".join(lines + remarks(view.warnings, view.notes))


def report(view: JobView) -> str:
    job, actual, errors = view.job, view.actual, view.error_pct() or {}
    estimate, prediction = job.estimate, job.prediction
    figures = [
        (
            "Duration",
            units.duration,
            estimate.duration_s if estimate else None,
            actual.duration_s if actual else None,
        ),
        (
            "Energy",
            units.energy,
            estimate.energy_kwh if estimate else None,
            actual.energy_kwh if actual else None,
        ),
        (
            "CO2",
            units.mass,
            prediction.co2_g if prediction else None,
            actual.co2_g if actual else None,
        ),
    ]
    rows = [
        [
            f"  {label}",
            _shown(predicted, as_text),
            _shown(used, as_text),
            _shown(errors.get(label.lower()), "{:+.1f}%".format),
        ]
        for label, as_text, predicted, used in figures
    ]
    header = ["", "Predicted", "Actual (partial)" if actual and view.partial else "Actual", "Error"]
    lines = [_title(job), table(header, rows), ""]
    if job.state == State.DONE and view.partial:
        lines.append(field("Ended", job.reason))
    if actual:
        lines.append(field("Started", clock(actual.started_at)))
        if actual.paused_s:
            drawn = f", drawing {units.energy(actual.paused_energy_kwh)} of the above"
            paused = units.duration(actual.paused_s) + drawn * bool(actual.paused_energy_kwh)
            lines.append(field("Paused", paused))
        for name, part in actual.components.items():
            how = f"{part.method} ({part.detail})" if part.detail else part.method
            lines.append(field(name.upper(), f"{units.energy(part.energy_kwh)}, {how}"))
        peaks = {"RAM": actual.peak_memory_bytes, "GPU memory": actual.peak_gpu_memory_bytes}
        if known := [f"{units.size(size)} {name}" for name, size in peaks.items() if size]:
            lines.append(field("Peak", ", ".join(known)))
    lines += [*_outlook(view.outlook), *_provenance(job), *_saving(view)]
    notes = view.notes + (caveats(job.source) if actual else [])
    return "\n".join(lines + remarks(view.warnings, notes))


def queue(views: Sequence[JobView], now: float) -> str:
    rows = []
    for view in views:
        job, start = view.job, view.job.started_at or view.job.planned_start
        when = _shown(start, lambda moment: clock(moment, "%a %d %b %H:%M"))
        if job.state == State.DONE:
            actual = view.actual
            when = when if actual else _UNKNOWN
            duration = _shown(actual.duration_s if actual else None, units.duration)
            co2 = _shown(actual.co2_g if actual else None, units.mass)
        else:
            if job.request.after and not (job.slot or job.planned_start):
                when = f"after job {job.request.after[-1]}"
            elif not (job.slot or job.started_at) and (job.planned_start or 0) <= now:
                when = "next free slot"
            duration = _shown(
                job.estimate.duration_s if job.estimate else None, lambda s: f"~{units.duration(s)}"
            )
            co2 = _shown(
                job.expected.co2_g if job.expected else None, lambda g: f"~{units.mass(g)}"
            )
        state = status(job)
        if ahead := view.outlook:
            state += "" if ahead.share_done is None else f" {int(100 * ahead.share_done)}%"
            duration = _shown(ahead.left_s, lambda s: f"~{units.duration(s)} left")
        rows.append([str(job.id), job.name, state, when, duration, co2])
    return table(["ID", "Name", "State", "Start", "Duration", "CO2"], rows, may_wrap=1)


def summary(views: Sequence[JobView]) -> str:
    rows = []
    for view in views:
        actual, errors = view.actual, view.error_pct() or {}
        rows.append(
            [
                str(view.job.id),
                view.job.name,
                status(view.job),
                _shown(actual.energy_kwh if actual else None, units.number),
                _shown(actual.co2_g if actual else None, units.mass),
                _shown(errors.get("co2"), "{:+.0f}%".format),
                _shown(view.saved_co2_g if actual else None, units.mass),
            ]
        )
    total = totals(views)
    kwh, co2 = _shown(total["energy_kwh"], units.number), _shown(total["co2_g"], units.mass)
    rows.append(["", "Total", "", kwh, co2, "", _shown(total["saved_co2_g"], units.mass)])
    lines = [table(["ID", "Name", "State", "kWh", "CO2", "Error", "Saved"], rows, may_wrap=1)]
    if total["overhead_energy_kwh"] is not None:
        kwh = units.energy(total["overhead_energy_kwh"])
        co2 = _shown(total["overhead_co2_g"], units.mass)
        lines.append(paragraph(f"Pilots and earlier attempts used a further {kwh}, {co2} CO2."))
    if not summable(view.job.source for view in views if view.actual or view.job.pilot):
        lines.append(paragraph("CO2 has no total: marginal and average figures do not add up."))
    hint = (
        "Figures of jobs that have not succeeded are partial. `ecosched report ID` says which "
        "were measured and which modelled."
    )
    return "\n".join([*lines, paragraph(hint)])
