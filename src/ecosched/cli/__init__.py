"""The commands: parse, call, print. Only the module of the one that was typed is imported."""

import io
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click

from ecosched import __version__
from ecosched.errors import EcoschedError, PilotError

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

WANTS_JSON = "ecosched.json"  # in the context, once --json has been read
# Each one's module, and the first line of its help.
_COMMANDS = {
    "submit": ("submit", "Pilot a job and queue it for the cleanest window."),
    "estimate": ("submit", "Pilot a job and show its plan, but queue nothing."),
    "run": ("submit", "Run a job now, in the foreground, and measure it."),
    "queue": ("queue", "List the jobs."),
    "show": ("queue", "Show one job, why it has its window, and its history."),
    "status": ("status", "Print running, success or failed, for a workflow tool."),
    "logs": ("queue", "Print a job's output."),
    "wait": ("queue", "Wait for jobs to end."),
    "serve": ("serve", "Show the queue live in a browser."),
    "start": ("control", "Start a waiting job as soon as a slot is free."),
    "hold": ("control", "Keep a job from starting until `release`."),
    "release": ("control", "Plan a held job again."),
    "pause": ("control", "Pause a running job until `resume`."),
    "resume": ("control", "Run a paused job from now to its end."),
    "cancel": ("control", "Cancel a job."),
    "retry": ("control", "Queue a failed, cancelled or lost job again, under the same id."),
    "move": ("control", "Plan a job that has not started for other times or sites."),
    "schedules": ("control", "List or remove the recurring jobs made with `submit --cron`."),
    "report": ("report", "Put predicted beside actual, for one job or many."),
    "compare": ("report", "Put two variants side by side, whole and per epoch or step."),
    "import": ("import_", "Bring in runs from CodeCarbon, eco2AI, sacct or report --csv."),
    "clean": ("report", "Remove old jobs' logs, samples and saved environments."),
    "grid": ("grid", "Chart the coming hours' intensity, and the best window."),
    "regions": ("grid", "Search the regions, and rank them within each basis."),
    "weather": ("grid", "Show whether forecasts use the weather, or turn that on or off."),
    "backtest": ("grid", "Replay the planner over history, and show what it saves."),
    "site": ("site", "Add, list, check and remove ssh hosts and Slurm clusters."),
    "share": ("share", "Plan around this machine's other users."),
    "config": ("config", "Show or change the settings."),
    "daemon": ("daemon", "Check or stop the daemon, which starts and exits by itself."),
    "service": ("daemon", "Keep the queue going through logout and reboot."),
    "doctor": ("daemon", "Show what this machine can meter, and how to do better."),
}


def _outline(params: list[click.Parameter] | None = None) -> click.Group:
    """Enough for listing the commands, which then imports none of them."""
    listed = [click.Command(name, help=summary) for name, (_, summary) in _COMMANDS.items()]
    return click.Group(commands=listed, params=params)


def _print_refusal(cause: str, remedy: str) -> None:
    import json

    click.echo(json.dumps({"error": {"cause": cause, "remedy": remedy}}, indent=2))


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for name in [cmd_name] if cmd_name in _COMMANDS else _COMMANDS:  # all, to suggest one
            module = import_module(f"{__name__}.{_COMMANDS[name][0]}")
            self.add_command(getattr(module, name, None) or getattr(module, f"{name}_"))
        return self.commands.get(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        _outline().format_commands(ctx, formatter)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        outline = _outline(self.params)
        return outline.shell_complete(click.Context(outline), incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        words = ctx.args.copy()
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if "--json" in words:
                _print_refusal(error.format_message(), "--help lists the options.")
            raise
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
        if ctx.meta.get(WANTS_JSON):
            _print_refusal(failure.cause, failure.remedy)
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
