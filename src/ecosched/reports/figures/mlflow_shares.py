"""Which of a job's figures belong to which of the MLflow runs that it logged to."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ecosched.data.sources import is_observed
from ecosched.reports.figures.view import JobView
from ecosched.scheduler.jobs.records import Usage

Note = dict[str, Any]  # of one run, as the hook wrote it
_ROUNDING_S = 0.01


def main_runs(notes: Sequence[Note]) -> list[Note]:
    """The outermost runs that an attempt created; or else those that it resumed."""
    created = {note["id"]: note for note in notes if note["created"]}
    outermost = [note for note in created.values() if note["parent"] not in created]
    parents = {note["parent"] for note in outermost}
    if len(outermost) > 1 and len(parents) == 1 and None not in parents:
        return [outermost[0] | {"id": parents.pop()}]
    return outermost or list({note["id"]: note for note in notes}.values())


def _methods(usage: Usage) -> str:
    return ", ".join(f"{name.upper()} {part.method}" for name, part in usage.components.items())


def shares(
    view: JobView, parts: Sequence[dict[str, Any]], grid: str
) -> Iterator[tuple[Note, str, dict[str, Any]]]:
    """For each attempt and each of its main runs: the run, the attempt's name and its figures."""
    job = view.job
    attempts = [*job.earlier_runs, *filter(None, [job.actual])]
    notes: dict[int, list[Note]] = defaultdict(list)
    for part in parts:
        begun_by = part["started_at"] + _ROUNDING_S
        if begun := [n for n, usage in enumerate(attempts) if usage.started_at <= begun_by]:
            notes[begun[-1]] += part["runs"]
    for index, noted in notes.items():
        usage, runs = attempts[index], main_runs(noted)
        is_delayed = usage is job.actual and job.needs_daemon
        share = {
            "job_id": job.id,
            "runs": len(runs),
            "energy_kwh": usage.energy_kwh,
            "co2_g": usage.co2_g,
            "saved_co2_g": view.saved_co2_g if is_delayed else None,
            "duration_s": usage.duration_s,
            "energy_method": _methods(usage),
            "grid": grid,
            "settled": is_observed(job.source),
        }
        for run in runs:
            yield run, f"{job.key}.{index + 1}", share
