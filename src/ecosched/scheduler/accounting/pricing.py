"""What a run has used and emitted, and how far it has come."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from ecosched.data.series import Series
from ecosched.errors import EcoschedError
from ecosched.formats.units import JOULES_PER_KWH
from ecosched.scheduler.accounting.samples import thinned
from ecosched.scheduler.jobs.folder import JobFolder
from ecosched.scheduler.jobs.job import Job
from ecosched.scheduler.jobs.records import LOCAL, Component, Estimate, Usage, Work
from ecosched.tracker.progress.reader import Progress
from ecosched.tracker.records import MeterState, Sample
from ecosched.tracker.run.folder import RunDir, parts_of, time_worked_s

_DOUBT = {"apportioned": 1, "modelled": 2}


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


def _unbroken(samples: Iterable[Sample]) -> Iterator[Sample]:
    """The record with its pauses cut out, and what was drawn during them."""
    previous, idle_j = None, 0.0
    for sample in samples:
        if previous and sample.paused_s > previous.paused_s:
            idle_j += sample.energy_j - previous.energy_j
        previous, working_j = sample, sample.energy_j - idle_j
        yield Sample(sample.time - sample.paused_s, sample.active_s, sample.cpu_s, working_j, 0, 0)


def price_run(
    job: Job, folder: JobFolder, run: RunDir, most_samples: int | None = None
) -> tuple[Usage | None, Series | None]:
    """What a run has used so far, in all its parts, and the slots that priced it."""
    recorded = [
        (part, first.time - first.elapsed_s, last)
        for part in parts_of(run)
        if (first := part.first_sample()) and (last := part.last_sample())
    ]
    if not recorded:
        return None, None
    started_at, ended_at, pue = recorded[0][1], recorded[-1][2].time, job.pue
    meters, lasts = [part.meter_state() for part, _, _ in recorded], [r[2] for r in recorded]
    notes = list(dict.fromkeys(note for state in meters for note in state.notes))
    series = emitted_g = run_now_g = there_g = None
    try:
        series = folder.grid().series(min(job.queued_at, started_at), max(ended_at, started_at))
        first_choice, usual = job.on_first_site(), series
        if first_choice is not job:
            usual = (
                folder.of(first_choice).grid().series(job.queued_at, max(ended_at, job.queued_at))
            )
    except EcoschedError as error:
        notes.append(error.cause)
    else:
        emitted_g, run_now_g, instead_at = 0.0, 0.0, job.queued_at
        for part, began_at, last in recorded:
            emitted_g += co2_g(thinned(part, most_samples), series, pue)
            unbroken = _unbroken(thinned(part, most_samples))
            run_now_g += co2_g(unbroken, usual, first_choice.pue, instead_at - began_at)
            if first_choice is not job:
                unbroken = _unbroken(thinned(part, most_samples))
                there_g = (there_g or 0) + co2_g(unbroken, series, pue, instead_at - began_at)
            instead_at += last.active_s
        if not series.covers(started_at, ended_at):
            notes.append(
                "The intensity file does not cover all of the run; its nearest value was held."
            )
    if len(recorded) > 1:
        notes.append(
            f"It ran in {len(recorded)} parts. Time lost to restarts cannot be told from work, so "
            "the figure for starting at submission includes it."
        )
    kwh_per_joule = pue / JOULES_PER_KWH
    stopped_s = sum(max(began_at - a[2].time, 0) for a, (_, began_at, _) in pairwise(recorded))
    paused_j = sum(
        _paused_j(thinned(part, most_samples)) for part, _, last in recorded if last.paused_s
    )
    use = result.gpu_use if (result := run.result()) else None
    usage = Usage(
        started_at,
        sum(last.active_s for last in lasts),
        sum(last.cpu_s for last in lasts),
        sum(last.energy_j for last in lasts) * kwh_per_joule,
        _components(meters, lasts, kwh_per_joule),
        emitted_g,
        run_now_g,
        notes,
        paused_s=stopped_s + sum(last.paused_s for last in lasts),
        paused_energy_kwh=paused_j * kwh_per_joule,
        gpus_used=max(state.gpus_used for state in meters),
        peak_memory_bytes=_peak(state.peak_memory_bytes for state in meters),
        peak_gpu_memory_bytes=_peak(state.peak_gpu_memory_bytes for state in meters),
        work=_work_of(recorded[-1][0]),
        run_now_there_co2_g=there_g,
        # A site's GPUs cannot be waited for here.
        gpu_use=use and replace(use, pinned=use.pinned and job.site == LOCAL),
    )
    return usage, series


def _peak(sizes: Iterable[int | None]) -> int | None:
    return max((size for size in sizes if size is not None), default=None)


def _components(
    meters: list[MeterState], lasts: list[Sample], kwh_per_joule: float
) -> dict[str, Component]:
    components = {}
    for name in ("cpu", "gpu", "ram"):
        if ways := [
            (s.methods[name], s.details.get(name, "")) for s in meters if name in s.methods
        ]:
            # A sum is no surer than its least sure part.
            method, detail = max(ways, key=lambda way: _DOUBT.get(way[0], 0))
            energy_kwh = sum(getattr(last, f"{name}_j") for last in lasts) * kwh_per_joule
            components[name] = Component(energy_kwh, method, detail)
    return components


def _work_of(run: RunDir) -> Work | None:
    status = run.status()
    if not (progress := status and status.progress):
        return None
    done, total, per_epoch = progress.done, progress.total, progress.steps_per_epoch
    if progress.unit != "epoch":
        return Work(steps=done, total_steps=total, skipped=progress.skipped)
    done = max(done, max((epoch for epoch, _ in run.epoch_ends()), default=0))
    if not per_epoch:
        return Work(epochs=done, total_epochs=total, skipped=progress.skipped)
    steps = round(done * per_epoch)
    return Work(done, steps, total, total and round(total * per_epoch), progress.skipped)


@dataclass(frozen=True)
class Prospect:
    progress: Progress | None
    estimate: Estimate | None  # of the whole run, from the run itself
    left_s: float | None  # None once it has outlasted all that we know

    @property
    def share_done(self) -> float | None:
        """Unknown where more work may follow, and never all of it: the job is still running."""
        progress = self.progress
        if not (progress and progress.total) or progress.doubt or progress.done > progress.total:
            return None
        return min(progress.done / progress.total, 0.99)

    def overshoot_s(self, job: Job, now: float) -> float:
        """How far past its deadline the job ends at its present pace, unless it stops early."""
        return now + (self.left_s or 0.0) - job.deadline if job.deadline else 0.0


def prospect(job: Job, run: RunDir) -> Prospect:
    status = run.status()
    progress, estimate = status.progress if status else None, None
    # A lone counter may be one stage of the job, where a history or the user covered all of it.
    partial = progress and (progress.may_repeat or progress.doubt)
    short = not (status and status.estimate and status.estimate.duration_s > job.longest_s)
    outranked = partial and short and job.estimate and not job.pilot
    restarted = len(parts_of(run)) > 1  # so this part has not seen the whole run
    if progress and status and status.estimate and not (outranked or restarted):
        estimate = Estimate.of(status.estimate, job.pue, f"From {progress.describe()}.")
        at_least = bool(progress.doubt)
        estimate = replace(estimate, at_least=at_least, at_most=progress.at_most and not at_least)
    expected = estimate or job.estimate
    left_s = expected.duration_s - time_worked_s(run) if expected else 0.0
    return Prospect(None if outranked else progress, estimate, left_s if left_s > 0 else None)
