"""`backtest`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ecosched.cli import options
from ecosched.cli.setup import revive_quietly
from ecosched.errors import InputError
from ecosched.home import Home

if TYPE_CHECKING:
    from ecosched.data.series import Series
    from ecosched.scheduler.backtest.foresight import Mode
    from ecosched.scheduler.backtest.workloads import Workload


def _workload(jobs_file: str | None, past_jobs: bool, history: "Series") -> "Workload":
    from ecosched.scheduler.backtest import workloads
    from ecosched.scheduler.backtest.jobs_file import read_jobs_file

    if jobs_file is not None:
        return read_jobs_file(Path(jobs_file).expanduser(), history)
    if not past_jobs:
        return workloads.built_in(history)
    from ecosched.scheduler.store import Store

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
@click.option("--offline", is_flag=True, expose_value=False, hidden=True)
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
    region: str | None,
    as_json: bool,
    **typed: Any,
) -> None:
    """Replay the planner over a grid's history, and show what it would have saved.

    \b
    Example:
      ecosched backtest --intensity history.csv --jobs jobs.csv --gpus 8
    """
    from ecosched import config
    from ecosched.cli import arguments
    from ecosched.data.files import read_intensity_file
    from ecosched.data.regions import find_region
    from ecosched.reports import backtest as report
    from ecosched.scheduler.backtest.comparison import compare
    from ecosched.scheduler.backtest.replay import Rules

    if jobs_file is not None and past_jobs:
        raise InputError("--jobs and --past-jobs each name a workload.", "Give one of them.")
    if paused_power is not None and not pausable:
        raise InputError("--paused-power applies to jobs that pause.", "Add --pausable.")
    revive_quietly()
    settings = config.load(Home.find().config)
    paused_pct = config.parse_number((paused_power or "0").rstrip("%"), "--paused-power", 0, 100)
    rules = Rules(
        gpus, arguments.setting(min_saving, "min_saving", settings), pausable, paused_pct / 100
    )
    if region is None:
        region = os.environ.get("ECOSCHED_REGION") or settings.region
    place = None if region is None else find_region(region)
    path = Path(intensity).expanduser()
    file = read_intensity_file(path)
    result = compare(file.series, _workload(jobs_file, past_jobs, file.series), mode, rules, place)
    if as_json:
        return options.print_json(report.document(result, file.basis, file.notes))
    click.echo(report.text(result, path.name, file.notes))
