"""`config` and `daemon`."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import click

from ecosched.cli import options
from ecosched.cli.options import print_json
from ecosched.errors import EcoschedError, InputError
from ecosched.system.home import Home


def revive_quietly() -> None:
    """For commands that work without the queue, and so must not fail with it."""
    with suppress(EcoschedError, OSError):
        if Home.find().database.exists():
            from ecosched.cli import session

            session.open_queue()


def _print_config(as_json: bool, only: str | None = None, changed: str | None = None) -> None:
    from ecosched import config as settings
    from ecosched.reports.render.terminal import harmless

    path = Home.find().config
    values = asdict(settings.load(path))
    values |= {key: "(hidden)" for key in settings.SECRETS if values[key]}
    if only:
        settings.check_key(only)
    if as_json:
        print_json({only: values[only]} if only else {"path": str(path), **values})
    elif only:
        click.echo("" if values[only] is None else harmless(str(values[only])))
    else:
        click.echo(f"# {harmless(str(path))}")
        for key, value in values.items():
            if changed in (None, key):
                click.echo(harmless(f"{key} = {'(not set)' if value is None else value}"))
        if region := os.environ.get("ECOSCHED_REGION"):
            click.echo(harmless(f"# ECOSCHED_REGION={region} overrides region and intensity"))


@click.group(invoke_without_command=True)
@options.as_json
@click.pass_context
def config(context: click.Context, as_json: bool) -> None:
    """Show or change the settings.

    \b
    Example:
      ecosched config set region DE
    """
    revive_quietly()
    context.obj = as_json
    if not context.invoked_subcommand:
        _print_config(as_json)


@config.command("get")
@click.argument("key")
@options.as_json
@click.pass_obj
def get_setting(json_first: bool, key: str, as_json: bool) -> None:
    """Print one setting.

    \b
    Example:
      ecosched config get region
    """
    _print_config(as_json or json_first, key)


def _ask_for(key: str) -> str:
    """So that it stays out of the shell's history."""
    if sys.stdin.isatty():
        return str(click.prompt(key, hide_input=True, err=True))
    if not (text := sys.stdin.readline().rstrip("\r\n")):
        raise InputError(f"No {key} was given.", "Type it when asked, or pipe it in.")
    return text


def _checked(key: str, value: str) -> tuple[str, list[str]]:
    """A grid setting as it is stored, and notes on how it was understood."""
    from ecosched import config as settings
    from ecosched.data import choice, files, own_figures
    from ecosched.data.services import live
    from ecosched.formats.tables.hints import FileHints

    home = Home.find()
    try:
        current = settings.load(home.config)
    except InputError:  # this may be the very command that mends it
        current = settings.Config(offline=True)
    if key == "region":
        region, notes = choice.resolve_region(value, choice.access_for(current), home)
        return region.code, notes + choice.hourly_hint(region)
    if key == "intensity" and own_figures.constant(value) is None:
        path = Path(os.path.abspath(os.path.expanduser(value)))
        try:
            return str(path), files.read_intensity_file(path, FileHints.of_config(current)).notes
        except InputError as error:
            remedy = re.sub(r"--intensity-(?=[a-z])", "the setting intensity_", error.remedy)
            raise InputError(error.cause, remedy) from None
    if key == "service":
        live.parse_service(value)
    elif key.startswith("intensity_"):
        FileHints(**{key.removeprefix("intensity_"): value})
    return value, []


@config.command("set")
@click.argument("key")
@click.argument("value", required=False)
@options.as_json
@click.pass_obj
def set_setting(json_first: bool, key: str, value: str | None, as_json: bool) -> None:
    """Check a setting and store it. Leave out a key or password to be asked for it.

    \b
    Example:
      ecosched config set region DE
    """
    from ecosched import config as settings
    from ecosched.reports.render.terminal import paragraph

    settings.check_key(key)
    if value is None and key not in settings.SECRETS:
        raise click.UsageError("Missing argument 'VALUE'.")
    value, notes = _checked(key, _ask_for(key) if value is None else value)
    settings.save(Home.find().config, key, value)
    _print_config(as_json or json_first, changed=key)
    for note in notes:
        click.echo(paragraph(note, "Note: ", 2), err=True)


@config.command("unset")
@click.argument("key")
@options.as_json
@click.pass_obj
def unset_setting(json_first: bool, key: str, as_json: bool) -> None:
    """Return a setting to its default.

    \b
    Example:
      ecosched config unset pue
    """
    from ecosched import config as settings

    settings.save(Home.find().config, key, None)
    _print_config(as_json or json_first, changed=key)


def _print_status(as_json: bool) -> None:
    from ecosched.scheduler.daemon import background

    home = Home.find()
    process = background.find(home)
    running = process is not None or background.is_running(home)
    if as_json:
        print_json({"running": running, "pid": process.pid if process else None})
    elif running:
        click.echo(
            f"The daemon is running ({f'pid {process.pid}' if process else 'on another host'})."
        )
    else:
        click.echo("The daemon is not running. Any other command starts it if jobs are waiting.")


@click.group()
def daemon() -> None:
    """Check or stop the daemon, which starts and exits by itself.

    \b
    Example:
      ecosched daemon status
    """


@daemon.command()
@options.as_json
def status(as_json: bool) -> None:
    """Say whether it is running.

    \b
    Example:
      ecosched daemon status
    """
    _print_status(as_json)


@daemon.command()
@options.as_json
def stop(as_json: bool) -> None:
    """Stop it. Running jobs go on; waiting ones wait for the next command.

    \b
    Example:
      ecosched daemon stop
    """
    from ecosched.scheduler.daemon import background

    background.stop(Home.find())
    Home.find().upkeep_wanted.unlink(missing_ok=True)
    _print_status(as_json)


@daemon.command()
@click.option("--take-over", is_flag=True, help="Claim the queue of a host that is gone.")
@options.as_json
def start(take_over: bool, as_json: bool) -> None:
    """Start it if jobs are waiting, say after a reboot.

    \b
    Example:
      ecosched daemon start
    """
    from ecosched.cli import session
    from ecosched.scheduler.daemon.queue import Queue

    queue = Queue(Home.find())
    with queue.exclusive(take_over):
        pass
    session.advance(queue)
    _print_status(as_json)
