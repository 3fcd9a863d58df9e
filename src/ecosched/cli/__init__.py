"""The commands: parse, call, print. Slow imports wait inside them, so --help is quick."""

import io
import logging
import sys
from typing import Any

import click

from ecosched import __version__
from ecosched.cli import (
    backtest,
    clean,
    control,
    doctor,
    grid,
    inspect,
    regions,
    results,
    schedules,
    service,
    setup,
    site,
    submit,
)
from ecosched.errors import EcoschedError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except EcoschedError as error:
            failure = error
        except BrokenPipeError:
            raise
        except OSError as error:
            where = f": {error.filename}" if error.filename else ""
            failure = EcoschedError(
                f"{error.strerror or error}{where}.",
                "Check the path, its permissions and the free space.",
            )
        from ecosched.reports.render.terminal import paragraph

        click.echo(paragraph(str(failure), "Error: "), err=True)
        ctx.exit(failure.exit_status)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ecosched")
def cli() -> None:
    """Run a job when the grid is cleanest, and report what it really used.

    \b
    Example:
      ecosched submit train.py --lr 0.1
    """
    # A tick's trouble with some other job is for the daemon's log, not this terminal.
    logging.getLogger("ecosched").addHandler(logging.NullHandler())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


for _command in (
    *(submit.submit, submit.estimate, submit.run),
    *(inspect.queue, inspect.show, inspect.logs, inspect.wait),
    *(results.report, results.compare, results.import_history),
    *(control.start, control.pause, control.resume, control.cancel, control.retry),
    *(schedules.schedules, control.move, site.site, clean.clean, service.service),
    *(grid.grid, regions.regions, backtest.backtest, doctor.doctor, setup.config, setup.daemon),
):
    cli.add_command(_command)
