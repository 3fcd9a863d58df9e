"""The commands: parse, call, print. Only the module of the one that was typed is imported."""

import io
import sys
from importlib import import_module
from typing import Any

import click

from ecosched import __version__
from ecosched.errors import EcoschedError, PilotError

_FAMILIES = {
    "submit": "submit estimate run",
    "queue": "queue show logs wait",
    "control": "start pause resume cancel retry move schedules",
    "report": "report compare import clean",
    "grid": "grid regions backtest",
    "site": "site",
    "config": "config",
    "daemon": "daemon service doctor",
}
_MODULES = {name: module for module, names in _FAMILIES.items() for name in names.split()}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for name in [cmd_name] if cmd_name in _MODULES else _MODULES:  # all, to suggest one
            module = import_module(f"{__name__}.{_MODULES[name]}")
            self.add_command(getattr(module, name, None) or getattr(module, f"{name}_"))
        return self.commands.get(cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except EcoschedError as error:
            failure = error
        except KeyboardInterrupt as interrupt:
            if not (notes := getattr(interrupt, "__notes__", None)):
                raise
            failure = EcoschedError("\n".join(notes))
        except BrokenPipeError:
            raise
        except OSError as error:
            where = f": {error.filename}" if error.filename else ""
            failure = EcoschedError(
                f"{error.strerror or error}{where}.",
                "Check the path, its permissions and the free space.",
            )
        from ecosched.reports.render.terminal import harmless, paragraph

        for line in failure.output if isinstance(failure, PilotError) else ():
            click.echo(f"  | {harmless(line.expandtabs())}", err=True)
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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
