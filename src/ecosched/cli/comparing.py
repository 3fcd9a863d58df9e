"""`estimate` with several regions: one job, planned in each."""

from collections.abc import Sequence
from dataclasses import replace

import click

from ecosched.cli import grid_options
from ecosched.cli.arguments import JobOptions
from ecosched.cli.options import print_json
from ecosched.config import Config
from ecosched.data.grid import Grid
from ecosched.formats import units
from ecosched.formats.times import clock
from ecosched.reports.figures.view import JobView
from ecosched.reports.render import documents, terminal
from ecosched.reports.render.terminal import remarks
from ecosched.reports.sections import sources
from ecosched.scheduler.admission import submission
from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.jobs.job import Job


def _planned_in(queue: Queue, job: Job, grid: Grid, pue: float) -> Job:
    assert job.estimate
    scale, (low_kwh, high_kwh) = pue / job.request.pue, job.estimate.energy_range_kwh
    estimate = replace(
        job.estimate,
        energy_kwh=job.estimate.energy_kwh * scale,
        energy_range_kwh=(low_kwh * scale, high_kwh * scale),
    )
    values = {
        "source": grid.source,
        "request": replace(job.request, pue=pue),
        "estimate": estimate,
        "prediction": None,
        "pilot": None,  # it ran here, and was priced in the first region only
    }
    return submission.estimate_only(queue, job.with_values(values), grid)


def _co2_g(job: Job) -> float:
    assert job.prediction
    return job.prediction.co2_g


def _row(job: Job) -> list[str]:
    assert job.estimate
    assert job.prediction
    return [
        f"{job.source.region} ({job.source.region_name})",
        f"{job.request.pue:g}",
        units.number(job.estimate.energy_kwh),
        clock(job.planned_start, "%a %H:%M") if job.planned_start else "-",
        units.mass(job.prediction.co2_g),
        units.mass(job.prediction.run_now_co2_g),
    ]


def show(
    queue: Queue, job: Job, grids: Sequence[Grid], options: JobOptions, config: Config
) -> None:
    assert job.estimate
    by_basis: dict[str | None, list[Job]] = {}
    for grid in grids:
        planned = _planned_in(queue, job, grid, grid_options.pue(options.pue, grid, config))
        by_basis.setdefault(grid.source.basis, []).append(planned)
    groups = [sorted(jobs, key=_co2_g) for jobs in by_basis.values()]
    every = [planned for jobs in groups for planned in jobs]
    if options.as_json:
        listed = [
            documents.job_document(JobView(planned, None, planned.all_warnings)) | {"rank": rank}
            for jobs in groups
            for rank, planned in enumerate(jobs, 1)
        ]
        return print_json({"estimates": listed})
    lines = [f"One job of {units.duration(job.estimate.duration_s)}, cleanest region first"]
    for jobs in groups:
        header = ["Region", "PUE", "kWh", "Start", "CO2", "If started now"]
        basis = sources.basis_words(jobs[0].source.basis)
        lines += [
            "",
            f"Basis: {basis}",
            terminal.table(header, [_row(planned) for planned in jobs]),
        ]
    lines += ["", *(terminal.field("Grid", sources.grid_line(planned.source)) for planned in every)]
    notes = [note for planned in every for note in planned.source.notes]
    if len(groups) > 1:
        notes.append("Figures on different bases count different things, and are ranked apart.")
    click.echo("\n".join(lines + remarks([], list(dict.fromkeys(notes)))))
    for line in remarks(list(dict.fromkeys(w for p in every for w in p.all_warnings)), []):
        click.echo(line, err=True)
