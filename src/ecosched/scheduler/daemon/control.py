"""Starting, pausing, cancelling and retrying a job by hand."""

import time
from dataclasses import replace
from typing import Any

from ecosched.errors import InputError
from ecosched.scheduler.accounting import budgets
from ecosched.scheduler.admission import estimates
from ecosched.scheduler.admission.submission import check_times, pilot_reason
from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.jobs import dependencies, moves
from ecosched.scheduler.jobs.job import Job, Kind, Outcome, State
from ecosched.scheduler.jobs.records import LOCAL


def start(queue: Queue, job_id: int) -> None:
    with queue.exclusive():
        job = queue.store.get(job_id)
        if job.kind == Kind.SCHEDULE:
            raise InputError(
                f"{job_id} is a schedule, so it cannot be started.",
                "`start` takes the jobs that its ticks queue.",
            )
        if job.state not in (State.WAITING, State.PILOTING):
            raise InputError(
                f"Job {job_id} is {job.state}, so it cannot be started.",
                "`resume` continues a paused job, and `retry` runs a failed one again.",
            )
        values: dict[str, Any] = {"request": replace(job.request, now=True, not_before=None)}
        if job.state == State.WAITING and not job.estimate:
            values["planned_start"] = time.time()
        queue.store.change(job, "Asked to start now.", forced=True, plan=None, **values)


def pause(queue: Queue, job_id: int) -> None:
    with queue.exclusive():
        job = queue.store.get(job_id)
        _refuse_tracked(job)
        if job.site != LOCAL:
            raise InputError(
                f"Job {job_id} is on {job.site}, so it cannot be paused.", "`cancel` ends it."
            )
        if job.state not in (State.RUNNING, State.PAUSED):
            raise InputError(
                f"Job {job_id} is {job.state}, so it cannot be paused.",
                "Only a job that has started can be; `cancel` ends any other.",
            )
        if not job.held:
            reason = f"Paused by hand, until `ecosched resume {job_id}`."
            values = {"held": True, "forced": False, "plan": None, "reason": reason}
            queue.store.change(job, "Asked to pause.", **values)


def resume(queue: Queue, job_id: int) -> None:
    with queue.exclusive():
        job = queue.store.get(job_id)
        if job.state not in (State.RUNNING, State.PAUSED):
            raise InputError(
                f"Job {job_id} is {job.state}, so it cannot be resumed.",
                "`start` runs a waiting job now, and `retry` runs a failed one again.",
            )
        if job.held or job.state == State.PAUSED or job.checkpointing:
            reason = "Resumed by hand, to run to its end."
            values = {"held": False, "forced": True, "plan": None, "reason": reason}
            queue.store.change(job, "Asked to resume.", **values)


def _refuse_tracked(job: Job) -> None:
    if job.kind == Kind.TRACKED:
        raise InputError(
            f"Job {job.id} is a block tracked inside another program.", "Interrupt it there."
        )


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
        _refuse_tracked(job)
        with queue.store.transaction():
            _end(queue, job)
            for run in queue.store.live() if job.kind == Kind.SCHEDULE else ():
                if run.schedule_id == job.id and run.state == State.WAITING:
                    _end(queue, run)
        if job.kind == Kind.SCHEDULE:
            queue.folder(job).launch_file.unlink(missing_ok=True)


def _end(queue: Queue, job: Job) -> None:
    if job.is_underway:
        queue.store.change(job, "Asked to stop.", cancel_requested=True)
        return
    reason = "Removed." if job.kind == Kind.SCHEDULE else "Cancelled."
    ending = {"state": State.DONE, "outcome": Outcome.CANCELLED, "finished_at": time.time()}
    queue.store.change(job, reason, reason=reason, next_tick=None, **ending)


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
    with queue.exclusive(), queue.store.transaction():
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
            "source": job.source.unsettled(),
            "estimate": estimate,
            "attempt": job.attempt + 1,
            "queued_at": moment,
            "deadline": deadline,
            "cancel_requested": False,
            "held": False,
            "forced": False,
            "warnings": [],
            "pilot": None if pilots_again else job.pilot,
            "earlier_runs": job.earlier_runs + [usage for usage in spent if usage],
        }
        if job.siting:
            values["siting"] = moves.for_retry(job.siting, bool(duration_s or pilots_again))
        values |= dict.fromkeys(
            (
                "outcome",
                "exit_code",
                "planned_start",
                "plan",
                "started_at",
                "finished_at",
                "prediction",
                "actual",
            )
        )
        if pilots_again:
            values |= {"state": State.PILOTING, "reason": pilot_reason(queue, job)}
        else:
            values |= queue.admitted(job.with_values(values), queue.machine())
        queue.store.change(job, "Retried.", **values)
        queue.replanner.replan(queue.machine(), moment)
        if reason := budgets.refusal(queue.store.get(job_id)):
            raise InputError(reason, "Give `retry` a larger one with that option.")


def _check_retry(queue: Queue, job: Job) -> None:
    if job.kind == Kind.SCHEDULE:
        raise InputError(f"{job.id} is a schedule, not a job.", "Submit it again with --cron.")
    if job.state != State.DONE:
        raise InputError(
            f"Job {job.id} is still {job.state}.",
            "Only a failed, cancelled or lost job can be retried.",
        )
    if job.outcome == Outcome.SUCCEEDED:
        raise InputError(f"Job {job.id} succeeded.", "To run it again, submit it again.")
    if not queue.folder(job).launch_file.exists():
        raise InputError(f"The saved environment of job {job.id} is gone.", "Submit it again.")
    dependencies.check(queue.store, job.request.after)
