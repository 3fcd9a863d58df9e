"""The part of a long queue that a round has to look at, so that its work does not grow with it."""

import heapq
import os
from collections.abc import Sequence

from ecosched.scheduler.jobs.job import Job, State

LONG_QUEUE = 100
_NEXT_IN_LINE = 16 + 2 * (os.cpu_count() or 1)


def _only_bides(job: Job) -> bool:
    """Nothing can be due for it before its planned start."""
    is_planned = job.plan and job.planned_start and job.state == State.WAITING
    return bool(is_planned and not (job.siting.offers or job.schedule_id or job.spec.cron))


class Horizon:
    def __init__(self) -> None:
        self._jobs: Sequence[Job] = ()
        self._near: list[Job] = []
        self._holds_until = 0.0

    def near(self, jobs: Sequence[Job], now: float) -> list[Job]:
        """All but the planned jobs that are well down the line, and that no other waits for."""
        if len(jobs) <= LONG_QUEUE:
            return list(jobs)
        if jobs is not self._jobs or now > self._holds_until:
            starts = [(job.planned_start or 0.0) if _only_bides(job) else 0.0 for job in jobs]
            later = heapq.nsmallest(_NEXT_IN_LINE, filter(now.__lt__, starts))
            last = max(later, default=now)
            wanted = {job.id for job, start in zip(jobs, starts, strict=True) if start <= last}
            near: list[Job] = []
            for job in reversed(jobs):  # a job can wait only for earlier ones
                if job.id in wanted:
                    near.append(job)
                    wanted.update(job.spec.after)
            self._jobs, self._near, self._holds_until = jobs, near[::-1], min(later, default=now)
        return self._near
