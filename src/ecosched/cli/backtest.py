"""`backtest`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ecosched.cli import grid_options, options
from ecosched.cli.setup import revive_quietly
from ecosched.errors import InputError
from ecosched.formats.tables.hints import CHOICES, FileHints
from ecosched.system.home import Home

if TYPE_CHECKING:
    from ecosched.data.files import IntensityFile
    from ecosched.data.series import Series
    from ecosched.scheduler.backtest.foresight import Mode
    from ecosched.scheduler.backtest.workloads import Workload

_SLOW_FROM_JOBS = 2000


def _jobs_hints(typed: dict[str, Any]) -> FileHints:
    try:
        return FileHints(**{key: typed[f"jobs_{key}"] for key in ("timezone", "dates", "decimal")})
    except InputError as error:
        raise InputError(error.cause.replace("--intensity", "--jobs", 1), error.remedy) from error


def _history(text: str, hints: FileHints) -> tuple[Path, "IntensityFile"]:
    from ecosched.data.files import read_intensity_file
    from ecosched.data.own_figures import constant

    path = Path(text).expanduser()
    if not path.exists() and constant(text) is not None:
        raise InputError(
            "A constant intensity leaves nothing to back-test.",
            "Give --intensity a file of time,intensity rows.",
        )
    return path, read_intensity_file(path, hints)


def _workload(
    jobs_file: str | None, hints: FileHints, past_jobs: bool, history: "Series"
) -> "Workload":
    from ecosched.scheduler.backtest import workloads
    from ecosched.scheduler.backtest.jobs_file import read_jobs_file

    if jobs_file is not None:
        return read_jobs_file(Path(jobs_file).expanduser(), history, hints)
    if not past_jobs:
        return workloads.built_in(history)
    from ecosched.scheduler.jobs.store import Store

    database = Home.find().database
    return workloads.past(Store(database).jobs(True) if database.exists() else [], history)


@click.command()
@click.option("--intensity", required=True, metavar="FILE", help="The grid's history, as CSV.")
@click.option(
    "--jobs",
    "jobs_file",
    metavar="FILE",
    help="A CSV of submit,duration_s,deadline[,watts,gpus]. Default: a built-in workload.",
)
@click.option("--past-jobs", is_flag=True, help="Replay your own finished jobs instead.")
@click.option(
    "--forecast",
    "mode",
    type=click.Choice(["perfect", "typical", "adaptive"], case_sensitive=False),
    default="adaptive",
    help="What the planner knows. Default: adaptive.",
)
@click.option("--gpus", type=click.IntRange(1, 10**9), metavar="N", help="Default: no limit.")
@click.option("--pausable", is_flag=True, help="Let jobs rest through the peaks.")
@click.option("--paused-power", metavar="PCT", help="What a paused job still draws. Default: 0.")
@click.option("--min-saving", metavar="PCT", help="Wait only to save this much. Default: 2.")
@click.option("--region", metavar="R", help="The history's region, for its time zone and averages.")
@click.option("--offline", is_flag=True, help="Do not look up --region by-ip.")
@grid_options.file_hints
@click.option("--jobs-timezone", metavar="ZONE", help="As --intensity-timezone, for the jobs file.")
@click.option(
    "--jobs-dates",
    metavar="ORDER",
    type=click.Choice(CHOICES["dates"], case_sensitive=False),
    help="day-first or month-first.",
)
@click.option(
    "--jobs-decimal",
    metavar="MARK",
    type=click.Choice(CHOICES["decimal"], case_sensitive=False),
    help="point or comma.",
)
@options.as_json
def backtest(
    intensity: str,
    jobs_file: str | None,
    past_jobs: bool,
    mode: "Mode",
    gpus: int | None,
    pausable: bool,
    paused_power: str | None,
    min_saving: str | None,
    as_json: bool,
    **typed: Any,
) -> None:
    """Replay the planner over history, and show what it saves.

    \b
    Example:
      ecosched backtest --intensity history.csv --jobs jobs.csv --gpus 8
    """
    from ecosched import config
    from ecosched.cli import arguments
    from ecosched.data.choice import access_for, resolve_region
    from ecosched.formats.numbers import parse_number
    from ecosched.reports.render import backtest as report
    from ecosched.scheduler.backtest.comparison import compare
    from ecosched.scheduler.backtest.replay import Rules

    if jobs_file is not None and past_jobs:
        raise InputError("--jobs and --past-jobs each name a workload.", "Give one of them.")
    if paused_power is not None and not pausable:
        raise InputError("--paused-power applies to jobs that pause.", "Add --pausable.")
    revive_quietly()
    settings = config.load(Home.find().config)
    paused_pct = parse_number((paused_power or "0").rstrip("%"), "--paused-power", 0, 100)
    rules = Rules(
        gpus, arguments.setting(min_saving, "min_saving", settings), pausable, paused_pct / 100
    )
    grid, region, notes = grid_options.GridOptions.take(typed), None, list[str]()
    if named := grid.region or os.environ.get("ECOSCHED_REGION") or settings.region:
        region, notes = resolve_region(named, access_for(settings, grid.offline), Home.find())
    path, file = _history(intensity, grid.file_hints())
    workload = _workload(jobs_file, _jobs_hints(typed), past_jobs, file.series)
    if len(workload.jobs) > _SLOW_FROM_JOBS and sys.stderr.isatty():
        click.echo(f"Replaying {len(workload.jobs):,} jobs; this may take minutes.", err=True)
    result = compare(file.series, workload, mode, rules, region, file.basis)
    if as_json:
        return options.print_json(report.document(result, file.basis, notes + file.notes))
    click.echo(report.text(result, path.name, file.basis, notes + file.notes))
