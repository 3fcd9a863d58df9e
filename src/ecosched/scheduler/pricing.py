"""Joules over time, times the grid's intensity and the PUE."""

from collections.abc import Iterable
from itertools import pairwise

from ecosched.data.series import Series
from ecosched.errors import EcoschedError
from ecosched.scheduler.folder import JobFolder
from ecosched.scheduler.jobs import Job
from ecosched.scheduler.records import Component, Usage
from ecosched.tracker.rundir import RunDir, Sample
from ecosched.units import JOULES_PER_KWH


def co2_g(samples: Iterable[Sample], series: Series, pue: float, shift_s: float = 0.0) -> float:
    """Each interval's energy at that interval's intensity, as if run `shift_s` later."""
    total = 0.0
    for before, after in pairwise(samples):
        end = after.time + shift_s
        # Counted back from the end, so a suspend or a clock change is not spread over.
        start = end - (after.elapsed_s - before.elapsed_s)
        total += (after.energy_j - before.energy_j) * series.mean(start, end)
    return total * pue / JOULES_PER_KWH


def _paused_j(samples: Iterable[Sample]) -> float:
    return sum(b.energy_j - a.energy_j for a, b in pairwise(samples) if b.paused_s > a.paused_s)


def price_run(job: Job, folder: JobFolder, run: RunDir) -> tuple[Usage | None, Series | None]:
    """What a run has used so far, and the slots that priced it."""
    first, last = run.first_sample(), run.last_sample()
    if not first or not last:
        return None, None
    started_at, pue, meters = first.time - first.elapsed_s, job.request.pue, run.meter_state()
    notes = list(meters.notes)
    series = emitted_g = run_now_g = None
    try:
        series = folder.grid().series(min(job.queued_at, started_at), max(last.time, started_at))
    except EcoschedError as error:
        notes.append(error.cause)
    else:
        emitted_g = co2_g(run.samples(), series, pue)
        run_now_g = co2_g(run.samples(), series, pue, job.queued_at - started_at)
        if not series.covers(started_at, last.time):
            notes.append(
                "The intensity file does not cover all of the run; its nearest value was held."
            )
    joules = {"cpu": last.cpu_j, "gpu": last.gpu_j, "ram": last.ram_j}
    components = {
        name: Component(
            joules[name] * pue / JOULES_PER_KWH, meters.methods[name], meters.details.get(name, "")
        )
        for name in joules
        if name in meters.methods
    }
    energy_kwh = last.energy_j * pue / JOULES_PER_KWH
    usage = Usage(
        started_at,
        last.active_s,
        last.cpu_s,
        energy_kwh,
        components,
        emitted_g,
        run_now_g,
        notes,
        paused_s=last.paused_s,
        paused_energy_kwh=_paused_j(run.samples()) * pue / JOULES_PER_KWH if last.paused_s else 0.0,
        gpus_used=meters.gpus_used,
        peak_memory_bytes=meters.peak_memory_bytes,
        peak_gpu_memory_bytes=meters.peak_gpu_memory_bytes,
    )
    return usage, series
