"""Jobs that wait for other jobs. A job can only name earlier ones, so there are no circles."""

import time
from collections.abc import Sequence

from ecosched.errors import InputError
from ecosched.scheduler.jobs.job import Job, Kind, Outcome, State
from ecosched.scheduler.jobs.store import Store

_ENDINGS = {
    Outcome.FAILED: "failed",
    Outcome.CANCELLED: "was cancelled",
    Outcome.OVER_BUDGET: "went over its budget",
    Outcome.LOST: "was lost",
    None: "was withdrawn",
}


def awaited(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    """By key, those of the unfinished jobs that must end before each can start."""
    by_id = {job.id: job for job in jobs}
    latest_run: dict[int, Job] = {}
    found = {}
    for job in jobs:
        others = [by_id[job_id] for job_id in job.request.after if job_id in by_id]
        if job.schedule_id:  # two runs of one command would write over each other's files
            others += [latest_run[job.schedule_id]] if job.schedule_id in latest_run else []
            latest_run[job.schedule_id] = job
        if others and job.started_at is None:
            found[job.key] = others
    return found


def check(store: Store, after: Sequence[int]) -> None:
    for other in map(store.get, after):
        if other.kind in (Kind.SCHEDULE, Kind.ESTIMATE):
            raise InputError(
                f"--after {other.id}: that is not a job that runs once.",
                "`ecosched queue` lists the jobs.",
            )
        if other.outcome not in (None, Outcome.SUCCEEDED):
            raise InputError(
                f"--after {other.id}: that job {_ENDINGS[other.outcome]}.",
                f"Run `ecosched retry {other.id}` first.",
            )


def end_the_stranded(store: Store) -> None:
    """End the jobs that wait for one that did not succeed, and so on down the chain."""
    jobs = store.live()
    unfinished = {job.id for job in jobs}
    waiting = [job for job in jobs if job.request.after and not job.slot and not job.started_at]
    outcomes = store.outcomes({n for job in waiting for n in job.request.after} - unfinished)
    for job in waiting:
        ended = (job_id for job_id in job.request.after if job_id not in unfinished)
        if culprit := next((n for n in ended if outcomes.get(n) != Outcome.SUCCEEDED), None):
            reason = f"Not run, as job {culprit}, which it waited for, "
            reason += f"{_ENDINGS[outcomes.get(culprit)]}."
            ending = {"state": State.DONE, "outcome": Outcome.CANCELLED, "finished_at": time.time()}
            store.change(job, reason, reason=reason, **ending)
            unfinished.discard(job.id)
            outcomes[job.id or 0] = Outcome.CANCELLED
