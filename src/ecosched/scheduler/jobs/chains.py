"""The jobs whose results a job with a snapshot must see."""

from ecosched.scheduler.jobs.job import Job
from ecosched.scheduler.jobs.store import Store
from ecosched.tracker.records import Predecessor


def predecessors(store: Store, job: Job) -> list[Predecessor]:
    """Those that it waited for, and theirs in turn, each from its first attempt to its end."""
    found, pending, seen = [], list(job.spec.after) if job.spec.snapshot else [], set()
    while pending:
        if (job_id := pending.pop()) in seen:
            continue
        seen.add(job_id)
        earlier = store.get(job_id)
        pending += earlier.spec.after
        starts = [usage.started_at for usage in earlier.earlier_runs]
        if earlier.started_at and (end := earlier.siting.results_at or earlier.finished_at):
            key = store.folder(earlier).snapshot.parent.name if earlier.spec.snapshot else None
            found.append(Predecessor(min([earlier.started_at, *starts]), end, key))
    return found
