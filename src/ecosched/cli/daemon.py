"""`daemon`, `service` and `doctor`."""

import time

import click

from ecosched.cli import console
from ecosched.cli.console import client, print_json, session
from ecosched.reports.render.terminal import harmless, paragraph
from ecosched.scheduler.daemon import background
from ecosched.scheduler.daemon import service as services

_STARTING_S = 15.0


def _print_daemon(as_json: bool) -> None:
    home = client().session().home
    process = background.find(home)
    running = process is not None or background.is_running(home)
    if as_json:
        print_json({"running": running, "pid": process.pid if process else None})
    elif running:
        where = f"pid {process.pid}" if process else "on another host"
        click.echo(f"The daemon is running ({where}).")
    else:
        click.echo("The daemon is not running. Any other command starts it if jobs are waiting.")


@click.group()
def daemon() -> None:
    """Check or stop the daemon, which starts and exits by itself.

    \b
    Example:
      ecosched daemon status
    """


@daemon.command("status")
@console.as_json
def status_daemon(as_json: bool) -> None:
    """Say whether it is running.

    \b
    Example:
      ecosched daemon status
    """
    _print_daemon(as_json)


@daemon.command("stop")
@console.as_json
def stop_daemon(as_json: bool) -> None:
    """Stop it. Running jobs go on; waiting ones wait for the next command.

    \b
    Example:
      ecosched daemon stop
    """
    background.stop(home := client().session().home)
    home.upkeep_wanted.unlink(missing_ok=True)
    _print_daemon(as_json)


@daemon.command("start")
@click.option("--take-over", is_flag=True, help="Claim the queue of a host that is gone.")
@console.as_json
def start_daemon(take_over: bool, as_json: bool) -> None:
    """Start it if jobs are waiting, say after a reboot.

    \b
    Example:
      ecosched daemon start
    """
    with client().session().queue.exclusive(take_over):
        client().session().advance()
    _print_daemon(as_json)


def _print_service(as_json: bool) -> None:
    home = session(needs_queue=False).home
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


@service.command("install")
@console.as_json
def install_service(as_json: bool) -> None:
    """Set up a systemd user unit or a launchd agent.

    \b
    Example:
      ecosched service install
    """
    services.install(home := client().session().home)
    give_up_at = time.monotonic() + _STARTING_S
    while not services.is_running(home) and time.monotonic() < give_up_at:
        time.sleep(0.1)
    _print_service(as_json)


@service.command("uninstall")
@console.as_json
def uninstall_service(as_json: bool) -> None:
    """Remove it. Jobs stay, and an ordinary daemon takes over.

    \b
    Example:
      ecosched service uninstall
    """
    services.uninstall(client().session().home)
    _print_service(as_json)


@service.command("status")
@console.as_json
def status_service(as_json: bool) -> None:
    """Say whether it is installed and running.

    \b
    Example:
      ecosched service status
    """
    _print_service(as_json)


@click.command()
@console.as_json
def doctor(as_json: bool) -> None:
    """Show what this machine can meter, and how to do better.

    \b
    Example:
      ecosched doctor
    """
    from ecosched.api import checkup
    from ecosched.reports.render.checkup import checkup_text

    findings = checkup.examine(session(needs_queue=False).home)
    print_json(findings) if as_json else click.echo(checkup_text(findings))
