"""`service`."""

import time

import click

from ecosched.cli import options
from ecosched.cli.options import print_json
from ecosched.cli.setup import revive_quietly
from ecosched.system.home import Home

_STARTING_S = 15.0


def _print_status(as_json: bool) -> None:
    from ecosched.reports.render.terminal import harmless, paragraph
    from ecosched.scheduler.daemon import service as services

    home = Home.find()
    chosen, running = services.for_this_system(home), services.is_running(home)
    installed = chosen.file.exists()
    caveat = chosen.caveat() if installed else None
    if as_json:
        standing = {"installed": installed, "running": running, "manager": chosen.manager}
        return print_json(standing | {"file": str(chosen.file), "caveat": caveat})
    if not installed:
        return click.echo("No service is installed. `ecosched service install` sets one up.")
    how = "running" if running else "not running; `ecosched service install` starts it again"
    click.echo(paragraph(f"The {chosen.manager} service is installed and {how}. {caveat or ''}"))
    click.echo(harmless(str(chosen.file)))


@click.group()
def service() -> None:
    """Keep the queue going through logout and reboot.

    \b
    Example:
      ecosched service install
    """


@service.command()
@options.as_json
def install(as_json: bool) -> None:
    """Set up a systemd user unit or a launchd agent.

    \b
    Example:
      ecosched service install
    """
    from ecosched.scheduler.daemon import service as services

    home = Home.find()
    services.install(home)
    give_up_at = time.monotonic() + _STARTING_S
    while not services.is_running(home) and time.monotonic() < give_up_at:
        time.sleep(0.1)
    _print_status(as_json)


@service.command()
@options.as_json
def uninstall(as_json: bool) -> None:
    """Remove it. Jobs stay, and an ordinary daemon takes over.

    \b
    Example:
      ecosched service uninstall
    """
    from ecosched.scheduler.daemon import service as services

    services.uninstall(Home.find())
    revive_quietly()
    _print_status(as_json)


@service.command()
@options.as_json
def status(as_json: bool) -> None:
    """Say whether it is installed and running.

    \b
    Example:
      ecosched service status
    """
    revive_quietly()
    _print_status(as_json)
