"""Starting, cancelling and retrying a job by hand."""

import time
from dataclasses import replace
from typing import Any

from ecosched.errors import InputError
from ecosched.scheduler import budgets, estimates
from ecosched.scheduler.jobs import Job, Kind, Outcome, State
from ecosched.scheduler.queue import Queue
from ecosched.scheduler.submission import check_times


def start(queue: Queue, job_id: int) -> None:
    with queue.exclusive():
        job = queue.store.get(job_id)
        if job.state not in (State.WAITING, State.PILOTING):
            raise InputError(
                f"Job {job_id} is {job.state}, so it cannot be started.",
                f"`ecosched show {job_id}` has the details; `retry` runs a failed job again.",
            )
        values: dict[str, Any] = {"request": replace(job.request, now=True, not_before=None)}
        if job.state == State.WAITING:
            values |= {"planned_start": time.time(), "crowded": False, "reason": "Started by hand."}
        queue.store.change(job, "Asked to start now.", **values)


def cancel(queue: Queue, job_id: int) -> None:
    """End a job that has not started; ask one that has to stop."""
    with queue.exclusive():
        job = queue.store.get(job_id)
        if job.state == State.DONE:
            if job.outcome == Outcome.CANCELLED:
                return
            raise InputError(
                f"Job {job_id} has already ended: {job.outcome}.",
                f"`ecosched report {job_id}` shows what it used.",
            )
        if job.kind == Kind.TRACKED:
            raise InputError(
                f"Job {job_id} is a block tracked inside another program.", "Interrupt it there."
            )
        if job.slot:
            queue.store.change(job, "Asked to stop.", cancel_requested=True)
            return
        queue.store.change(
            job,
            "Cancelled.",
            state=State.DONE,
            outcome=Outcome.CANCELLED,
            reason="Cancelled.",
            finished_at=time.time(),
        )
        queue.move_up_crowded(queue.machine())


def retry(
    queue: Queue,
    job_id: int,
    *,
    now: bool = False,
    deadline: float | None = None,
    duration_s: float | None = None,
    epochs: int | None = None,
    max_co2_g: float | None = None,
    max_energy_kwh: float | None = None,
) -> None:
    """Queue an unsuccessful job again under its own id. What it used so far stays on record."""
    with queue.exclusive():
        job, moment = queue.store.get(job_id), time.time()
        _check_retry(queue, job)
        request = job.request
        if deadline is None and (request.deadline or 0) > moment + job.longest_s:
            deadline = request.deadline
        request = replace(
            request,
            deadline=deadline,
            not_before=None if now else request.not_before,
            now=now or request.now,
            duration_s=duration_s or request.duration_s,
            max_co2_g=max_co2_g or request.max_co2_g,
            max_energy_kwh=max_energy_kwh or request.max_energy_kwh,
        )
        check_times(request, moment)
        estimate = job.estimate
        if duration_s:
            estimate = estimates.from_figures(request, duration_s, job.cpus, job.gpus)
        elif epochs and request.pilot:
            request, estimate = (
                replace(request, progress=replace(request.progress, epochs=epochs)),
                None,
            )
        elif epochs:
            raise InputError(f"Job {job_id} has no pilot to give --epochs to.", "Use --duration.")
        pilots_again = estimate is None and request.pilot is not None
        spent = [job.pilot if pilots_again else None, job.actual]
        values: dict[str, Any] = {
            "kind": Kind.QUEUED,
            "request": request,
            "estimate": estimate,
            "attempt": job.attempt + 1,
            "queued_at": moment,
            "deadline": deadline,
            "cancel_requested": False,
            "warnings": [],
            "pilot": None if pilots_again else job.pilot,
            "earlier_runs": job.earlier_runs + [usage for usage in spent if usage],
        }
        values |= dict.fromkeys(
            (
                "outcome",
                "exit_code",
                "planned_start",
                "started_at",
                "finished_at",
                "prediction",
                "actual",
            )
        )
        if pilots_again:
            values |= {"state": State.PILOTING, "reason": "The pilot waits for a free slot."}
        else:
            values |= queue.placed(job.with_values(values), queue.machine())
            if reason := budgets.refusal(job.with_values(values)):
                raise InputError(reason, "Give `retry` a larger one with that option.")
        queue.store.change(job, f"Retried. {values['reason']}", **values)


def _check_retry(queue: Queue, job: Job) -> None:
    if job.state != State.DONE:
        raise InputError(
            f"Job {job.id} is still {job.state}.",
            "Only a failed, cancelled or lost job can be retried.",
        )
    if job.outcome == Outcome.SUCCEEDED:
        raise InputError(f"Job {job.id} succeeded.", "To run it again, submit it again.")
    if not queue.folder(job).launch_file.exists():
        raise InputError(f"The saved environment of job {job.id} is gone.", "Submit it again.")
