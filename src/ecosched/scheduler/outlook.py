"""How far a running job has come, and what it is now expected to use in all."""

from dataclasses import dataclass

from ecosched.scheduler import parts
from ecosched.scheduler.estimates import in_kwh
from ecosched.scheduler.jobs import Job
from ecosched.scheduler.records import Estimate
from ecosched.tracker.progress import Progress
from ecosched.tracker.rundir import RunDir
from ecosched.tracker.status import read_status


@dataclass(frozen=True)
class Outlook:
    progress: Progress | None
    estimate: Estimate | None  # of the whole run, from the run itself
    left_s: float | None  # None once it has outlasted all that we know

    @property
    def share_done(self) -> float | None:
        progress = self.progress
        return min(progress.done / progress.total, 1.0) if progress and progress.total else None


def outlook(job: Job, run: RunDir) -> Outlook:
    status = read_status(run)
    progress, estimate = status.progress if status else None, None
    # A lone counter may be one stage of the job, where a history or the user covered all of it.
    outranked = progress and progress.may_repeat and job.estimate and not job.pilot
    restarted = len(parts.of(run)) > 1  # so this part has not seen the whole run
    if progress and status and status.estimate and not (outranked or restarted):
        estimate = in_kwh(status.estimate, job.request.pue, f"From {progress.describe()}.")
    expected = estimate or job.estimate
    left_s = expected.duration_s - parts.worked_s(run) if expected else 0.0
    return Outlook(None if outranked else progress, estimate, left_s if left_s > 0 else None)
