"""`submit`, `estimate` and `run`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from ecosched.cli import options
from ecosched.cli.grid_options import GridOptions

if TYPE_CHECKING:
    from ecosched.cli.submitting import Submission

_COMMAND = "SCRIPT_OR_COMMAND [ARGS]..."


def _submission(kind: str, typed: dict[str, Any]) -> "Submission":
    from ecosched.cli.arguments import JobOptions
    from ecosched.cli.submitting import Submission
    from ecosched.scheduler.jobs.job import Kind

    grid = GridOptions.take(typed)
    return Submission(JobOptions(grid=grid, **typed), Kind(kind))


@click.command(context_settings=options.ENDS_AT_COMMAND)
@options.planning
@options.sites
@options.job
@click.option(
    "--cron", metavar="EXPR", help="Run it at each tick, such as '0 1 * * *', within --deadline."
)
@click.option("--snapshot", is_flag=True, help="Run a copy of the files as they are now.")
@click.option("--wait", is_flag=True, help="Stay until the job ends, and print its report.")
@click.option("--detach", is_flag=True, help="Return before the pilot.")
@click.argument("command", nargs=-1, required=True, metavar=_COMMAND)
def submit(**typed: Any) -> None:
    """Pilot a job and queue it for the cleanest window.

    Our options come before the script; everything after it is the job's.

    \b
    Example:
      ecosched submit --deadline 'tomorrow 9am' train.py --lr 0.1
    """
    if typed["wait"] and typed["detach"]:
        raise click.UsageError("--wait and --detach contradict each other; give only one.")
    recurs = typed["cron"] is not None
    if recurs and (typed["wait"] or typed["after"]):
        raise click.UsageError("--cron cannot go with --wait or --after.")
    sys.exit(_submission("schedule" if recurs else "queued", typed).submit())


@click.command(context_settings=options.ENDS_AT_COMMAND)
@options.planning
@options.sites
@options.job
@click.option("--flops", metavar="N", help="Operations in all, with nothing to run: 3.14e23.")
@click.option("--tflops", metavar="N", help="Each device's real speed. --power is then each one's.")
@click.argument("command", nargs=-1, metavar=f"[{_COMMAND}]")
def estimate(**typed: Any) -> None:
    """Pilot a job and show its plan, but queue nothing.

    \b
    Examples:
      ecosched estimate train.py --lr 0.1
      ecosched estimate --region DE --duration 4h --power 300
      ecosched estimate --flops 1e21 --tflops 150 --power 400 --gpus 8
    """
    _submission("estimate", typed).estimate()


@click.command(context_settings=options.ENDS_AT_COMMAND)
@options.job
@click.argument("command", nargs=-1, required=True, metavar=_COMMAND)
def run(**typed: Any) -> None:
    """Run a job now, in the foreground, and measure it.

    Exits with the job's status. The report goes to stderr.

    \b
    Example:
      ecosched run train.py --lr 0.1
    """
    sys.exit(_submission("foreground", typed).run())
