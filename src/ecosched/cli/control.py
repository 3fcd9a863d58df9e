"""`start`, `pause`, `resume`, `cancel`, `retry`, `move` and `schedules`."""

import time
from typing import Any

import click

from ecosched.api.handles import MOVE_OPTIONS, RETRY_OPTIONS, Job
from ecosched.cli import console
from ecosched.cli.console import client, print_json
from ecosched.errors import InputError
from ecosched.reports.render import documents, listings
from ecosched.scheduler.jobs.job import Kind, State
from ecosched.scheduler.jobs.spec import JobSpec


def _job(job_id: int) -> Job:
    console.session()
    return client().job(job_id)


def _print_standing(job: Job, as_json: bool) -> None:
    console.print_job(job, as_json, listings.standing(job.record, time.time()))
    console.warn([] if job.record.state == State.DONE else job.record.all_warnings)


@click.command()
@console.job_id
@console.as_json
def start(job_id: int, as_json: bool) -> None:
    """Start a waiting job as soon as a slot is free.

    \b
    Example:
      ecosched start 3
    """
    _print_standing(_job(job_id).start(), as_json)


@click.command()
@console.job_id
@console.as_json
def pause(job_id: int, as_json: bool) -> None:
    """Pause a running job until `resume`.

    It is frozen, and keeps its memory and GPUs. One that was submitted with --checkpoint-signal
    is told to save and exit instead.

    \b
    Example:
      ecosched pause 3
    """
    _print_standing(_job(job_id).pause(), as_json)


@click.command()
@console.job_id
@console.as_json
def resume(job_id: int, as_json: bool) -> None:
    """Run a paused job from now to its end.

    \b
    Example:
      ecosched resume 3
    """
    _print_standing(_job(job_id).resume(), as_json)


@click.command()
@console.job_id
@console.as_json
def cancel(job_id: int, as_json: bool) -> None:
    """Cancel a job. A running one gets SIGTERM, then 10 s to exit.

    \b
    Example:
      ecosched cancel 3
    """
    # With no round first, which could start the very job that is being cancelled.
    _print_standing(client().job(job_id).cancel(), as_json)


@click.command()
@console.job_id
@console.options(JobSpec, only=RETRY_OPTIONS)
@console.as_json
def retry(job_id: int, as_json: bool, **given: Any) -> None:
    """Queue a failed, cancelled or lost job again, under the same id.

    \b
    Example:
      ecosched retry 3 --now
    """
    _print_standing(_job(job_id).retry(**given), as_json)


@click.command()
@console.job_id
@console.options(JobSpec, only=MOVE_OPTIONS)
@console.as_json
def move(job_id: int, as_json: bool, **given: Any) -> None:
    """Plan a job that has not started for other times or sites.

    \b
    Example:
      ecosched move 3 --site stockholm --not-before 22:00
    """
    _print_standing(_job(job_id).move(**given), as_json)


@click.group(invoke_without_command=True)
@console.as_json
@click.pass_context
def schedules(context: click.Context, as_json: bool) -> None:
    """List or remove the recurring jobs made with `submit --cron`.

    \b
    Examples:
      ecosched schedules
      ecosched schedules remove 4
    """
    if not context.invoked_subcommand:
        context.invoke(list_all, as_json=as_json)


@schedules.command("list")
@console.as_json
def list_all(as_json: bool) -> None:
    """List them.

    \b
    Example:
      ecosched schedules list
    """
    found = [job for job in client().jobs(finished=False) if job.record.kind == Kind.SCHEDULE]
    if as_json:
        print_json({"schedules": [documents.job_document(job.view()) for job in found]})
    elif found:
        click.echo(listings.schedules([job.record for job in found]))
    else:
        click.echo("No schedules. Make one with `ecosched submit --cron '0 1 * * *' backup.py`.")


@schedules.command()
@console.job_id
@console.as_json
def remove(job_id: int, as_json: bool) -> None:
    """Remove one, and cancel its jobs that have not started.

    \b
    Example:
      ecosched schedules remove 4
    """
    if (schedule := client().job(job_id)).record.kind != Kind.SCHEDULE:
        raise InputError(f"Job {job_id} is not a schedule.", "`ecosched schedules` lists them.")
    _print_standing(schedule.cancel(), as_json)
