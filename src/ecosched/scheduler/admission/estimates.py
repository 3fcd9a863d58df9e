"""A job's estimate: from its pilot, or from the figures that the user gave."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ecosched.data.grid import Grid
from ecosched.errors import InputError
from ecosched.formats import units
from ecosched.formats.units import JOULES_PER_KWH
from ecosched.scheduler.accounting.attempts import whole_usage
from ecosched.scheduler.jobs.job import Job
from ecosched.scheduler.jobs.records import Estimate, Usage
from ecosched.tracker.meters import hardware
from ecosched.tracker.progress import pilot
from ecosched.tracker.progress.estimate import RunEstimate, estimate_repeat
from ecosched.tracker.progress.reader import Progress
from ecosched.tracker.run.folder import RunDir

_MODELLED_RANGE = (0.3, 1.3)  # the model assumes full load, which few jobs hold
_ASSUMED_GB_PER_CPU = 1.0
_SPARE_LOAD = 0.25  # helper threads add a little to a single-threaded job


def from_figures(job: Job, duration_s: float) -> Estimate:
    cpus, gpus = (count * (job.spec.nodes or job.captured.nodes) for count in (job.cpus, job.gpus))
    if job.spec.power_w:
        watts, (low, high) = job.spec.power_w, (1.0, 1.0)
        basis = "Duration and power are as you gave them."
    else:
        ram_w = cpus * _ASSUMED_GB_PER_CPU * hardware.RAM_W_PER_GB
        watts = hardware.processor().watts(cpus) + ram_w + gpus * job.captured.w_per_gpu
        low, high = _MODELLED_RANGE
        basis = (
            f"Duration is as you gave it. Power is modelled: {units.number(watts)} W for "
            f"{units.counted(cpus, 'CPU')} and {units.counted(gpus, 'GPU')} at full load."
        )
    joules = watts * duration_s
    run = RunEstimate(duration_s, joules, (duration_s, duration_s), (joules * low, joules * high))
    return Estimate.of(run, job.pue, basis)


def from_pilot(job: Job, run: RunDir, usage: Usage, finished: bool) -> Estimate:
    """Raises InputError, with what was measured, where the pilot gives no estimate."""
    energy_j_at = [(sample.elapsed_s, sample.energy_j) for sample in run.samples()]
    status = run.status()
    progress = status.progress if status else None
    if finished:
        whole, basis = estimate_repeat(energy_j_at[-1:]), "The job ran to its end within the pilot."
        return _with_power(whole, job, usage, basis)
    if not (progress and (extrapolated := pilot.extrapolate(progress, energy_j_at))):
        raise _no_estimate(usage, progress)
    return _bounded(_with_power(extrapolated, job, usage, _basis(progress)), progress, usage)


def listed(jobs: Sequence[Job]) -> str:
    return f"job{'s' * (len(jobs) > 1)} {', '.join(str(job.id) for job in jobs)}"


def from_history(job: Job, earlier: Sequence[Job]) -> Estimate:
    """`earlier` are jobs that succeeded, the newest first."""
    runs = [(usage, other.pue) for other in earlier if (usage := whole_usage(other))]
    whole = estimate_repeat(
        [
            (u.duration_s, (u.energy_kwh - u.paused_energy_kwh) / pue * JOULES_PER_KWH)
            for u, pue in runs
        ]
    )
    basis = f"Estimated from its history ({listed(earlier[::-1])}), with no pilot."
    return _with_power(whole, job, runs[0][0], basis)


def from_flops(job: Job, flops: float, tflops: float) -> Estimate:
    """`tflops` and the job's power are each device's, and the devices share the work."""
    assert job.spec.power_w
    device_s, devices = flops / (tflops * 1e12), job.spec.gpus or 1
    duration_s, joules = device_s / devices, device_s * job.spec.power_w
    basis = (
        f"From your figures, nothing measured: {device_s / units.DAY_S:,.2f} device-days on "
        f"{units.counted(devices, 'device')} of {job.spec.power_w:g} W at PUE "
        f"{job.pue:g} is {joules * job.pue / JOULES_PER_KWH:,.2f} kWh."
    )
    run = RunEstimate(duration_s, joules, (duration_s, duration_s), (joules, joules))
    return Estimate.of(run, job.pue, basis)


def at_mean_intensity(job: Job, grid: Grid) -> Job:
    """For a job too long to plan."""
    assert job.estimate
    now, estimate = job.submitted_at, job.estimate
    end = now + min(estimate.duration_s, units.YEAR_S)
    g_per_kwh = grid.series(now, end).mean(now, end)
    reason = (
        "It runs too long for its start to matter, so it is priced at the mean intensity, "
        f"{units.number(g_per_kwh)} g/kWh."
    )
    return replace(job, prediction=estimate.at(g_per_kwh), reason=reason)


def _with_power(whole: RunEstimate, job: Job, usage: Usage, basis: str) -> Estimate:
    if watts := job.spec.power_w:
        low_s, high_s = whole.duration_range_s
        whole = replace(
            whole, energy_j=watts * whole.duration_s, energy_range_j=(watts * low_s, watts * high_s)
        )
        return Estimate.of(whole, job.pue, f"{basis} Power is as you gave it.")
    methods = ", ".join(f"{name.upper()} {part.method}" for name, part in usage.components.items())
    return Estimate.of(whole, job.pue, f"{basis} Energy: {methods}.")


def _basis(progress: Progress) -> str:
    ranks = f" on {progress.ranks} ranks" if progress.ranks > 1 else ""
    seen = replace(progress, doubt="", at_most=False).describe()
    text = f"Estimated from {seen}{ranks}, by {progress.source}"
    is_news = progress.loops and not seen.endswith(f"of {progress.loops}")
    text += f": {progress.loops}." if is_news else "."
    if progress.later_s >= 1:
        text += f" It then sleeps for {units.duration(progress.later_s)}."
    if progress.at_most:
        text += " That is a cap, and it may stop early."
    if progress.lost_hook:
        text += f" Note that {progress.lost_hook}."
    if progress.may_repeat and progress.unit == "epoch":
        return f"{text} This takes the job's counter for one epoch; if it is all, give --steps."
    if progress.within_epoch and progress.unit == "epoch" and progress.done < 2:
        return f"{text} Work between epochs, such as validation, may not have been seen."
    return text


def _bounded(estimate: Estimate, progress: Progress, pilots: Usage) -> Estimate:
    slowing = "each turn of its loop took longer than the one before"
    if doubt := progress.doubt or slowing * pilot.is_slowing(progress):
        option = "--epochs N" if progress.unit == "epoch" else "--steps N"
        is_of_pace = doubt == slowing or "differ in" in doubt or "later turns" in doubt
        total = f"its total with {option}, or " * (not is_of_pace)
        warning = (
            f"The estimate is a lower bound: {doubt}. So the job starts as soon as it can, and "
            f"its deadline cannot be promised. To settle it, give {total}its whole time with "
            "--duration."
        )
        return replace(estimate, at_least=True, warning=warning)
    if not progress.at_most:
        return estimate
    (_, longest_s), (_, most_kwh) = estimate.duration_range_s, estimate.energy_range_kwh
    return replace(
        estimate,
        at_most=True,
        duration_range_s=(min(pilots.duration_s, estimate.duration_s), longest_s),
        energy_range_kwh=(min(pilots.energy_kwh, estimate.energy_kwh), most_kwh),
    )


def _no_estimate(usage: Usage, progress: Progress | None) -> InputError:
    watts = usage.energy_kwh * JOULES_PER_KWH / max(usage.duration_s, 1e-9)
    measured = (
        f"In {units.duration(usage.duration_s)} the pilot used {units.energy(usage.energy_kwh)} "
        f"({units.number(watts)} W)"
    )
    unit_s = pilot.seconds_per_unit(progress) if progress else None
    lost = f" Note that {progress.lost_hook}." if progress and progress.lost_hook else ""
    if progress and unit_s and not progress.total:
        return InputError(
            f"The pilot found no total, so there is no estimate. {measured}, at "
            f"{units.duration(unit_s)} per {progress.unit}.{lost}",
            "Give the total with --epochs N (or --steps N), or the whole time with --duration 2h.",
        )
    return InputError(
        f"The pilot saw too little progress for an estimate. {measured}.{lost}",
        "Give the whole time with --duration 2h. If the job prints its progress, give --epochs N "
        "or --progress PATTERN, and allow a longer pilot with --pilot-time 10m.",
    )


def cpus_used(run: RunDir) -> int:
    """From the pilot's second half, which is past start-up."""
    samples = list(run.samples())
    middle, last = samples[(len(samples) - 1) // 2], samples[-1]
    load = (last.cpu_s - middle.cpu_s) / max(last.elapsed_s - middle.elapsed_s, 0.1)
    return max(1, math.ceil(load - _SPARE_LOAD))


def cpus_of_history(earlier: Sequence[Job]) -> int:
    import statistics

    loads = [j.actual.cpu_s / max(j.actual.duration_s, 0.1) for j in earlier if j.actual]
    asked = [job.cpus for job in earlier if job.pilot and not job.spec.cpus]
    return max(1, math.ceil(statistics.median(loads) - _SPARE_LOAD), *asked)
