"""Starting a job's runs, and reading how they ended."""

import os
import signal
import time
from typing import Any

from ecosched.errors import InputError
from ecosched.scheduler.accounting import budgets
from ecosched.scheduler.accounting.pricing import price_run
from ecosched.scheduler.admission import estimates
from ecosched.scheduler.daemon.reconcile import Seen
from ecosched.scheduler.jobs.folder import JobFolder
from ecosched.scheduler.jobs.job import Job, Kind, Outcome, State
from ecosched.scheduler.jobs.records import Share
from ecosched.system import atomic, locks, workers
from ecosched.tracker.processes import marked_processes
from ecosched.tracker.records import RunResult, RunSpec
from ecosched.tracker.run.folder import RunDir, last_lines

_QUICK_STARTS = 3
_SLOW_START_EVERY_S = 30
_BY_PAUSE_STATE = {"running": Seen.SUPERVISED, "pausing": Seen.PAUSING, "paused": Seen.FROZEN}


def observe(run: RunDir) -> Seen:
    # The lock first: a supervisor writes its result before it lets go.
    supervised = run.is_supervised()
    if run.result():
        return Seen.OVER
    if supervised:
        return _BY_PAUSE_STATE[run.pause_state()]
    gone = not run.spec_file.exists() and not marked_processes(str(run.path))
    return Seen.OVER if gone else Seen.UNSUPERVISED


def spec_for(job: Job, folder: JobFolder, slot: Share) -> RunSpec:
    request, piloting = job.request, job.state == State.PILOTING
    asked = request.gpus is not None
    spent = [job.actual] if job.actual else []
    return RunSpec(
        launch_file=str(folder.launch_file),
        # With no GPU of its own, a job is still charged for one that it is seen on.
        gpus=slot.gpus if slot.gpus or asked else request.visible_gpus,
        gpus_reserved=bool(slot.gpus)
        and (asked or (not piloting and job.estimate is not None and not request.duration_s)),
        visible_gpus=",".join(slot.gpus) if slot.gpus or (asked and request.visible_gpus) else None,
        foreground=job.kind == Kind.FOREGROUND,
        snapshot=(request.snapshot_folder or str(folder.snapshot)) if request.snapshot else None,
        pilot=request.pilot if piloting else None,
        progress=request.progress,
        budgets=[] if piloting else budgets.for_run(job, folder.grid(), time.time(), spent),
    )


def supervise(run: RunDir, stdin: bool = False) -> None:
    """Give a run a supervisor. Safe to repeat: only the first can start the job."""
    if not run.spec_file.exists():
        return
    starts = run.starts_file.stat() if run.starts_file.exists() else None
    if starts and starts.st_size >= _QUICK_STARTS:
        if not marked_processes(str(run.path)):
            cause = "".join(last_lines(run.supervisor_log, 1))
            detail = f"its supervisor keeps failing: {cause}"
            run.write_result(
                RunResult("not_started" if run.claim() else "lost", time.time(), None, detail)
            )
            return
        if abs(time.time() - starts.st_mtime) < _SLOW_START_EVERY_S:
            return
    if (lock := locks.try_lock(run.lock)) is not None:
        module = "tracker.supervisor"
        workers.spawn(module, [str(run.path)], log=run.supervisor_log, lock=lock, stdin=stdin)
        with open(run.starts_file, "ab", opener=atomic.private_opener) as file:
            file.write(b".")


def _verdict(result: RunResult, what: str) -> tuple[Outcome, str]:
    if result.ending == "cancelled":
        return Outcome.CANCELLED, "Cancelled."
    if result.ending == "over_budget":
        return Outcome.OVER_BUDGET, f"Stopped on reaching its budget of {result.detail}."
    if result.ending == "not_started":
        return Outcome.FAILED, f"The {what} could not start: {result.detail.rstrip('.')}."
    if result.ending == "lost":
        return Outcome.LOST, (
            f"How the {what} ended is unknown: its supervisor or the machine went down. It was "
            "not started again; check its logs, then use `ecosched retry`."
        )
    if result.exit_code == 0:
        return Outcome.SUCCEEDED, "Finished."
    return (
        Outcome.FAILED,
        f"The {what} {result.detail or f'exited with status {result.exit_code}'}.",
    )


def _checkpoint_doubts(job: Job, result: RunResult) -> list[str]:
    assert job.request.checkpoint
    if result.exit_code == 128 + signal.SIGKILL:
        how = "did not exit within --checkpoint-grace and was killed"
    elif result.exit_code == 128 + job.request.checkpoint.signal_number:
        how = "died of the checkpoint signal"
    else:
        return []
    return [f"It {how}, so it may have lost work since its last checkpoint."]


def conclude(
    job: Job, folder: JobFolder, most_cpus: int, verdict: tuple[Outcome, str] | None = None
) -> dict[str, Any]:
    """The columns that record an ended run. A good pilot leaves the state to the planner."""
    run, piloting = folder.run(), job.state == State.PILOTING
    result = run.result() or RunResult("lost", time.time())
    usage, series = price_run(job, folder, run)
    if series:
        folder.keep_intensity(series)
    values: dict[str, Any] = {"slot": None, "warnings": job.warnings + result.notes}
    outcome, reason = verdict or _verdict(result, "pilot" if piloting else "job")
    exit_code = None if result.ending == "piloted" else result.exit_code
    if not piloting:
        values |= {"actual": usage, "started_at": usage.started_at if usage else None}
        values["checkpointing"] = False
        if job.checkpointing and result.ending == "cancelled" and not job.cancel_requested:
            warnings = list(dict.fromkeys(values["warnings"] + _checkpoint_doubts(job, result)))
            return values | {"state": State.PAUSED, "warnings": warnings}
    else:
        values["pilot"] = usage
        if job.cancel_requested:
            outcome, reason, exit_code = Outcome.CANCELLED, "Cancelled.", None
        elif usage and (result.ending == "piloted" or outcome == Outcome.SUCCEEDED):
            request = job.request
            try:
                estimate = estimates.from_pilot(request, run, usage, result.ending == "exited")
            except InputError as error:
                outcome, reason, exit_code = Outcome.FAILED, str(error), None
            else:
                return values | {
                    "estimate": estimate,
                    "cpus": request.cpus or min(estimates.cpus_used(run), most_cpus),
                    "memory_gb": request.memory_gb or (usage.peak_memory_bytes or 0) / 1e9,
                    "gpus": run.meter_state().gpus_used if request.gpus is None else request.gpus,
                }
        elif outcome == Outcome.SUCCEEDED:
            outcome, reason = (
                Outcome.FAILED,
                f"The pilot left no readings in {os.fspath(run.path)}.",
            )
    return values | {
        "state": State.DONE,
        "outcome": outcome,
        "exit_code": exit_code,
        "reason": reason,
        "finished_at": result.finished_at,
    }
