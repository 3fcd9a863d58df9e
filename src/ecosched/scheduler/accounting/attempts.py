"""What a job's work took, where a retry went on from an earlier attempt's checkpoint."""

from dataclasses import replace

from ecosched.scheduler.jobs.job import Job
from ecosched.scheduler.jobs.records import Usage


def _work_ahead(usage: Usage) -> float:
    """What the attempt set out to do."""
    work = usage.work
    total = (work.total_epochs or work.total_steps) if work else None
    return total - work.skipped if work and total else 0.0


def whole_usage(job: Job) -> Usage | None:
    """The latest attempt, and the earlier ones back to the last that began from the start."""
    if not job.actual or not _work_ahead(job.actual):
        return job.actual
    newest_first = [job.actual, *reversed(job.earlier_runs)]
    ahead = [_work_ahead(usage) for usage in newest_first]
    whole = job.actual
    for earlier in newest_first[1 : ahead.index(max(ahead)) + 1]:
        paused_kwh = whole.paused_energy_kwh + earlier.paused_energy_kwh
        whole = replace(whole.after(earlier), paused_energy_kwh=paused_kwh)
    return whole
