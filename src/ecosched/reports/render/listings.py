"""The table of recurring jobs."""

from collections.abc import Sequence

from ecosched.formats import units
from ecosched.formats.times import clock
from ecosched.reports.figures.view import JobView, status_of
from ecosched.reports.render.terminal import paragraph, table
from ecosched.reports.sections import sites
from ecosched.reports.sections.wording import UNKNOWN, shown
from ecosched.scheduler.jobs.job import Job, Kind, State


def schedules(jobs: Sequence[Job]) -> str:
    rows = [
        [
            str(job.id),
            job.name,
            recurs.expression,
            recurs.deadline or "-",
            clock(job.next_tick, "%a %d %b %H:%M") if job.next_tick else job.state,
            f"~{units.duration(job.estimate.duration_s)}" if job.estimate else "-",
        ]
        for job in jobs
        if (recurs := job.request.recurrence)
    ]
    return table(["ID", "Name", "Cron", "Deadline", "Next tick", "Duration"], rows, may_wrap=1)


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
    return paragraph(f"{noun(job)} {job.id} {text}.")


def noun(job: Job) -> str:
    return "Schedule" if job.kind == Kind.SCHEDULE else "Job"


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
        if ahead := view.prospect:
            state += "" if ahead.share_done is None else f" {int(100 * ahead.share_done)}%"
            duration = shown(ahead.left_s, lambda s: f"~{units.duration(s)} left")
        rows.append([str(job.id), job.name, sites.state(job, state), when, duration, co2])
    return table(["ID", "Name", "State", "Start", "Duration", "CO2"], rows, may_wrap=1)
