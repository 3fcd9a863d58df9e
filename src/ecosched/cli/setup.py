"""`config` and `daemon`."""

import os
from contextlib import suppress
from dataclasses import asdict

import click

from ecosched.cli import options
from ecosched.cli.options import print_json
from ecosched.errors import EcoschedError
from ecosched.home import Home


def revive_quietly() -> None:
    """For commands that work without the queue, and so must not fail with it."""
    with suppress(EcoschedError, OSError):
        if Home.find().database.exists():
            from ecosched.cli import session

            session.open_queue()


def _print_config(as_json: bool, only: str | None = None) -> None:
    from ecosched import config as settings
    from ecosched.reports.layout import harmless

    path = Home.find().config
    values = asdict(settings.load(path))
    if only:
        settings.check_key(only)
    if as_json:
        print_json({only: values[only]} if only else {"path": str(path), **values})
    elif only:
        click.echo("" if values[only] is None else harmless(str(values[only])))
    else:
        click.echo(f"# {harmless(str(path))}")
        for key, value in values.items():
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
    """Print one setting."""
    _print_config(as_json or json_first, key)


@config.command("set")
@click.argument("key")
@click.argument("value")
@options.as_json
@click.pass_obj
def set_setting(json_first: bool, key: str, value: str, as_json: bool) -> None:
    """Check a setting and store it."""
    from ecosched import config as settings
    from ecosched.data.grid import choose_grid
    from ecosched.data.regions import find_region

    if key == "region":
        value = find_region(value).code
    elif key == "intensity" and choose_grid(None, value, "").rows:
        value = os.path.abspath(os.path.expanduser(value))
    settings.save(Home.find().config, key, value)
    _print_config(as_json or json_first)


@config.command("unset")
@click.argument("key")
@options.as_json
@click.pass_obj
def unset_setting(json_first: bool, key: str, as_json: bool) -> None:
    """Return a setting to its default."""
    from ecosched import config as settings

    settings.save(Home.find().config, key, None)
    _print_config(as_json or json_first)


def _print_status(as_json: bool) -> None:
    from ecosched.scheduler import daemon_control

    home = Home.find()
    process = daemon_control.find(home)
    running = process is not None or daemon_control.is_running(home)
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
    """Say whether it is running."""
    _print_status(as_json)


@daemon.command()
@options.as_json
def stop(as_json: bool) -> None:
    """Stop it. Running jobs go on; waiting ones wait for the next command."""
    from ecosched.scheduler import daemon_control

    daemon_control.stop(Home.find())
    _print_status(as_json)


@daemon.command()
@click.option("--take-over", is_flag=True, help="Claim the queue of a host that is gone.")
@options.as_json
def start(take_over: bool, as_json: bool) -> None:
    """Start it if jobs are waiting, say after a reboot."""
    from ecosched.cli import session
    from ecosched.scheduler.queue import Queue

    queue = Queue(Home.find())
    with queue.exclusive(take_over):
        pass
    session.advance(queue)
    _print_status(as_json)
