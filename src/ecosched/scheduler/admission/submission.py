"""Turning what the user typed into a job in the queue."""

import os
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ecosched.config import Config
from ecosched.data.grid import Grid
from ecosched.errors import InputError
from ecosched.formats import units
from ecosched.formats.times import iso, local_zone
from ecosched.scheduler.accounting import budgets
from ecosched.scheduler.admission import edits, estimates, history
from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.jobs import dependencies, moves
from ecosched.scheduler.jobs.job import Job, Kind, State
from ecosched.scheduler.jobs.records import LOCAL, Estimate, Prediction, Request, Share, Siting
from ecosched.system import atomic, locks
from ecosched.system.atomic import remove_tree
from ecosched.tracker.launch import Launch, capture
from ecosched.tracker.meters import nvidia
from ecosched.tracker.records import PilotSpec
from ecosched.tracker.workspace import isolation, snapshot

PILOT_NEEDS_A_SLOT = "The pilot waits for a free slot."
_YEAR_S = 365 * units.DAY_S
_LONGEST_PLANNED_S = 90 * units.DAY_S
_BLIND_DEADLINE = (
    "Its duration is unknown until its pilot, so the jobs that it waits for may run too late for "
    "its deadline. With --duration they are planned together."
)
_PILOTED = (Kind.QUEUED, Kind.ESTIMATE, Kind.SCHEDULE)


@dataclass(frozen=True)
class PilotWishes:
    limit_s: float | None = None
    always: bool = False  # even for a job that has a history


def check_times(request: Request, now: float) -> None:
    if request.deadline is not None and request.deadline <= now:
        raise InputError(
            f"The deadline, {iso(round(request.deadline))}, is in the past.",
            "Give a later one, such as --deadline 12h or --deadline 'tomorrow 9am'.",
        )
    if request.now and request.not_before is not None:
        raise InputError("--now and --not-before contradict each other.", "Give only one.")
    if request.deadline and request.not_before and request.not_before >= request.deadline:
        raise InputError(
            "--not-before is not earlier than --deadline.", "Leave room for the job between them."
        )


def draft(
    queue: Queue,
    kind: Kind,
    name: str | None,
    request: Request,
    grid: Grid,
    now: float,
    siting: Siting | None = None,
    site: str = LOCAL,
) -> Job:
    """A checked job that is not stored yet."""
    check_times(request, now)
    dependencies.check(queue.store, request.after)
    machine = queue.machine()
    here = not siting or any(option.site == LOCAL for option in siting.options)
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = nvidia.visible_gpus(queue.gpus, setting) if here else []
    for option, asked, present in (
        ("--cpus", request.cpus, machine.cpus),
        ("--gpus", request.gpus, len(visible)),
    ):
        if asked and asked > present and request.command and here:
            raise InputError(
                f"{option} {asked} is more than the {present} available here.",
                f"Ask for {present} or fewer.",
            )
    if request.memory_gb and request.memory_gb > machine.memory_gb and request.command and here:
        raise InputError(
            f"--memory is more than the {units.size(machine.memory_gb * 1e9)} available here.",
            "Ask for less.",
        )
    limits_w = [gpu.limit_w or nvidia.UNKNOWN_GPU_W for gpu in visible] or [nvidia.UNKNOWN_GPU_W]
    request = replace(
        request,
        visible_gpus=[gpu.uuid for gpu in visible],
        w_per_gpu=statistics.fmean(limits_w),
        time_zone=getattr(local_zone(), "key", None),
    )
    cpus, gpus = request.cpus or 1, len(visible) if request.gpus is None else request.gpus
    duration_s, estimate = request.duration_s, None
    if duration_s:
        nodes = (siting and siting.nodes) or 1
        estimate = estimates.from_figures(request, duration_s, cpus * nodes, gpus * nodes)
    return Job(
        kind=kind,
        name=name or _default_name(request.command),
        request=request,
        source=grid.source,
        state=State.PILOTING if not duration_s and kind in _PILOTED else State.WAITING,
        submitted_at=now,
        queued_at=now,
        deadline=request.deadline,
        cpus=cpus,
        gpus=gpus,
        memory_gb=request.memory_gb or 0.0,
        estimate=estimate,
        site=site,
        siting=siting,
    )


def _default_name(command: list[str]) -> str:
    script = next((word for word in command[:4] if word.endswith((".py", ".sh"))), None)
    return os.path.basename(script or command[0]) if command else "estimate"


def recall(queue: Queue, job: Job, wishes: PilotWishes) -> None:
    """Spare a job its pilot if it has run before, with the same command and files."""
    launch, request = capture(job.request.command), job.request
    job.fingerprint = history.fingerprint(job, launch)
    if job.state != State.PILOTING or wishes.always:
        return
    if earlier := history.earlier_runs(queue.store, job, launch, str(queue.home.state)):
        job.state, job.estimate = State.WAITING, estimates.from_history(request, earlier)
        job.cpus = request.cpus or min(estimates.cpus_of_history(earlier), queue.machine().cpus)
        peaks = (other.actual.peak_memory_bytes or 0 for other in earlier if other.actual)
        job.memory_gb = request.memory_gb or max(peaks) / 1e9
        if request.gpus is None:
            job.gpus = max(other.actual.gpus_used for other in earlier if other.actual)


def check_budgets(job: Job) -> None:
    if reason := budgets.refusal(job):
        raise InputError(reason, "Nothing was queued. Raise the budget, or shorten the job.")


def estimate_only(
    queue: Queue, job: Job, grid: Grid, by_site: Mapping[str, Grid] | None = None
) -> Job:
    """Plan a job that needs no pilot, and store nothing."""
    assert job.estimate
    if job.estimate.duration_s > _LONGEST_PLANNED_S:
        return job.with_values(_unplanned(job, job.estimate, grid))
    return job.with_values(
        queue.replanner.preview(job, queue.machine(), job.submitted_at, by_site or {job.site: grid})
    )


def _unplanned(job: Job, estimate: Estimate, grid: Grid) -> dict[str, Any]:
    now = job.submitted_at
    end = now + min(estimate.duration_s, _YEAR_S)
    g_per_kwh = grid.series(now, end).mean(now, end)
    co2_g = estimate.energy_kwh * g_per_kwh
    low_g, high_g = (kwh * g_per_kwh for kwh in estimate.energy_range_kwh)
    return {
        "prediction": Prediction(co2_g, (low_g, high_g), co2_g),
        "reason": "It runs too long for its start to matter, so it is priced at the mean "
        f"intensity, {units.number(g_per_kwh)} g/kWh.",
    }


def choose_pilot(
    queue: Queue, job: Job, launch: Launch, wishes: PilotWishes, config: Config
) -> PilotSpec:
    wanted = PilotSpec(
        isolation="copy" if config.pilot_isolation == "copy" else "overlay",
        scratch=str(queue.folder(job).path / f"ecosched-pilot-{job.key}"),
        state_folder=str(queue.home.state),
        copy_limit_bytes=config.pilot_copy_limit_mb * 1e6,
        limit_s=wishes.limit_s,
    )
    # A site chooses again, by what works there.
    return wanted if moves.runs_only_elsewhere(job) else isolation.choose(launch, wanted)


def prepare(
    queue: Queue,
    job: Job,
    grid: Grid,
    wishes: PilotWishes,
    config: Config,
    variables: Mapping[str, str] | None = None,
) -> None:
    """Write all that the job will need to its folder, or nothing."""
    queue.check_owner()
    command, folder = job.request.command, queue.folder(job)
    if elsewhere := moves.runs_only_elsewhere(job):  # the site resolves the command
        launch = Launch(command, os.getcwd(), dict(os.environ))
    else:
        launch = capture(command)
    launch = replace(launch, environment={**launch.environment, **(variables or {})})
    atomic.make_private_dir(folder.path)
    try:
        if job.request.snapshot:
            launch, live = snapshot.freeze(launch, str(folder.snapshot), str(queue.home.state))
            if live:
                names = ", ".join(os.path.relpath(path) for path in live[:5])
                more = f" and {len(live) - 5} more" if live[5:] else ""
                job.warnings = [f"Too big for the snapshot, so read live: {names}{more}."]
        elif job.kind != Kind.ESTIMATE and not elsewhere:
            job.request = replace(job.request, digests=edits.digests(launch))
        if job.state == State.PILOTING:
            job.request = replace(
                job.request, pilot=choose_pilot(queue, job, launch, wishes, config)
            )
        if grid.rows:
            folder.keep_intensity(grid.rows.between(job.submitted_at, grid.rows.end))
        launch.save(folder.launch_file)
        if job.kind == Kind.ESTIMATE:
            locks.try_lock(folder.owner_lock)  # held until this command exits
    except BaseException:
        remove_tree(folder.path)
        raise


def pilot_reason(queue: Queue, job: Job) -> str:
    unfinished = {other.id for other in queue.store.live()}
    if awaited := [job_id for job_id in job.request.after if job_id in unfinished]:
        return f"The pilot waits for job {awaited[0]}, which may make its input."
    return PILOT_NEEDS_A_SLOT


def plan_at_once(queue: Queue, job: Job) -> Job:
    """Give a stored job its place. Raises InputError if it is over budget there."""
    assert job.id is not None
    queue.replanner.replan(queue.machine(), time.time())
    job = queue.store.get(job.id)
    check_budgets(job)
    return job


def enqueue(queue: Queue, job: Job) -> Job:
    with queue.exclusive():
        try:
            with queue.store.transaction():
                if job.state == State.PILOTING:
                    job.reason = pilot_reason(queue, job)
                    if job.deadline and job.reason != PILOT_NEEDS_A_SLOT:
                        job.warnings = [*job.warnings, _BLIND_DEADLINE]
                    return queue.store.add(job, "Submitted.")
                job = job.with_values(queue.admitted(job, queue.machine()))
                return plan_at_once(queue, queue.store.add(job, "Submitted."))
        except InputError:
            remove_tree(queue.folder(job).path)
            raise


def run_now(queue: Queue, job: Job) -> Job:
    """Start a foreground job. It does not wait for a slot, but queued jobs wait for it."""
    with queue.exclusive():
        held = [other.slot for other in queue.store.live() if other.slot]
        taken = {uuid for slot in held for uuid in slot.gpus}
        free_first = sorted(job.request.visible_gpus, key=lambda uuid: uuid in taken)
        gpus = job.request.visible_gpus if job.request.gpus is None else free_first[: job.gpus]
        if taken & set(gpus) or job.cpus + sum(s.cpus for s in held) > queue.machine().cpus:
            job.warnings = [*job.warnings, "Other jobs held the CPUs or GPUs that this one shares."]
        job.planned_start, job.reason = time.time(), "Run in the foreground."
        job = queue.store.add(job, "Submitted.")
        return queue.launch(job, Share(job.cpus, gpus), stdin=True)
