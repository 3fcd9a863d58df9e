"""What an ended run means for its job, wherever it ran."""

import signal
import time
from functools import partial

from ecosched.errors import InputError
from ecosched.formats.units import JOULES_PER_KWH
from ecosched.scheduler.accounting.pricing import price_run
from ecosched.scheduler.admission import batch, estimates
from ecosched.scheduler.jobs import transitions
from ecosched.scheduler.jobs.folder import JobFolder
from ecosched.scheduler.jobs.job import Job, Outcome, State
from ecosched.scheduler.jobs.records import LOCAL
from ecosched.scheduler.jobs.transitions import Change, Ran
from ecosched.tracker.progress.counters import without_escapes
from ecosched.tracker.records import RunResult
from ecosched.tracker.run import checkpoint
from ecosched.tracker.run.folder import RunDir, last_lines

NOT_AGAIN = "It was not started again; check its logs, then use `ecosched retry`."
_ERROR_LINES = 20


def _verdict(job: Job, result: RunResult) -> tuple[Outcome, str]:
    what, detail = "pilot" if job.state == State.PILOTING else "job", result.detail
    match result.ending:
        case "cancelled":
            return Outcome.CANCELLED, "Cancelled."
        case "over_budget":
            return Outcome.OVER_BUDGET, f"Stopped on reaching its budget of {detail}."
        case "not_started":
            return Outcome.FAILED, f"The {what} could not start: {detail.rstrip('.')}."
        case "evicted":
            return Outcome.FAILED, f"On {job.site} it {detail}."
        case "revoked":
            return Outcome.CANCELLED, f"On {job.site} it {detail}."
        case "lost":
            cause = detail or "its supervisor or the machine went down"
            return Outcome.LOST, f"How the {what} ended is unknown: {cause}. {NOT_AGAIN}"
    if result.exit_code == 0 and not (detail and what == "pilot"):
        return Outcome.SUCCEEDED, "Finished."
    return Outcome.FAILED, f"The {what} {detail or f'exited with status {result.exit_code}'}."


def checkpoint_doubts(job: Job, run: RunDir, result: RunResult) -> list[str]:
    code = result.exit_code
    if code == checkpoint.SAVED_STATUS or (code == 0 and checkpoint.is_at_its_end(run) is False):
        return []
    if code == 0:
        return [
            "It exited with status 0 after the checkpoint signal, so it may have finished rather "
            "than saved. It is started again, and must find that out itself. To leave no doubt, "
            f"have it exit with status {checkpoint.SAVED_STATUS} once it has saved (but not "
            "under torchrun)."
        ]
    if code == 128 + signal.SIGKILL:
        how = "did not exit within --checkpoint-grace and was killed"
    elif code == 128 + (job.spec.checkpoint_signal or 0):
        how = "died of the checkpoint signal"
    elif code is None:
        how = "ended in an unknown way after the checkpoint signal"
    else:
        said = "".join(f' ("{without_escapes(x)[:200]}")' for x in last_lines(run.output, 1))
        how = f"failed with status {code} after the checkpoint signal{said}"
    return [f"It {how}, so it may have lost work since its last checkpoint."]


def conclusion(job: Job, folder: JobFolder, most_cpus: float) -> Change:
    run, spec = folder.run(job.active_run), job.spec
    result = run.result() or RunResult("lost", time.time())
    usage, series = price_run(job, folder, run)
    if series:
        folder.keep_intensity(series)
    meters = run.meter_state()
    by_node = {node: j * job.pue / JOULES_PER_KWH for node, j in meters.node_energy_j.items()}
    ran, (outcome, reason) = Ran(usage, result.notes, by_node), _verdict(job, result)
    exit_code = None if result.ending == "piloted" else result.exit_code
    if job.state != State.PILOTING:
        if job.checkpointing and result.ending == "cancelled" and not job.cancel_requested:
            doubts = checkpoint_doubts(job, run, result)
            return transitions.checkpointed(job, ran._replace(warnings=result.notes + doubts))
    elif job.cancel_requested:
        outcome, reason, exit_code = Outcome.CANCELLED, "Cancelled.", None
    elif usage and (result.ending == "piloted" or outcome == Outcome.SUCCEEDED):
        try:
            finished = result.ending == "exited"
            estimate = batch.after_pilot(
                job, partial(estimates.from_pilot, job, run, usage, finished)
            )
        except InputError as error:
            outcome, reason, exit_code = Outcome.FAILED, str(error), None
        else:
            cpus = spec.cpus or int(min(estimates.cpus_used(run), most_cpus))
            gpus = meters.gpus_used if spec.gpus is None else spec.gpus
            memory_gb = spec.memory_gb or (usage.peak_memory_bytes or 0) / 1e9
            return transitions.piloted(job, ran, estimate, cpus, gpus, memory_gb)
    elif outcome == Outcome.SUCCEEDED:
        outcome, reason = Outcome.FAILED, f"The pilot left no readings in {run.path}."
    elif job.site == LOCAL and job.captured.pilot and result.exit_code and not result.detail:
        from ecosched.tracker.workspace.isolation import second_try

        if pilot := second_try(job.captured.pilot, last_lines(run.output, _ERROR_LINES)):
            return transitions.pilot_tried_again(job, ran._replace(warnings=[]), pilot)
    return transitions.ended(job, outcome, reason, result.finished_at, ran, exit_code)
