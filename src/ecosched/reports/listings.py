"""The table of recurring jobs."""

from collections.abc import Sequence

from ecosched import units
from ecosched.reports.layout import clock, table
from ecosched.scheduler.jobs import Job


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
