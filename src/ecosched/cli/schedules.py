"""`schedules`: listing and removing recurring jobs."""

import click

from ecosched.cli import control, options
from ecosched.cli.options import JOB_ID, print_json


@click.group(invoke_without_command=True)
@options.as_json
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
@options.as_json
def list_all(as_json: bool) -> None:
    """List them.

    \b
    Example:
      ecosched schedules list
    """
    from ecosched.cli import session
    from ecosched.reports.figures.view import JobView
    from ecosched.reports.render import documents, listings
    from ecosched.scheduler.jobs.job import Kind

    queue = session.open_queue()
    found = [job for job in queue.store.live() if job.kind == Kind.SCHEDULE]
    if as_json:
        print_json({"schedules": [documents.job_document(JobView.of(queue, j)) for j in found]})
    elif found:
        click.echo(listings.schedules(found))
    else:
        click.echo("No schedules. Make one with `ecosched submit --cron '0 1 * * *' backup.py`.")


@schedules.command()
@click.argument("job_id", type=JOB_ID, metavar="ID")
@options.as_json
def remove(job_id: int, as_json: bool) -> None:
    """Remove one, and cancel its jobs that have not started.

    \b
    Example:
      ecosched schedules remove 4
    """
    from ecosched.errors import InputError
    from ecosched.scheduler.daemon.control import cancel
    from ecosched.scheduler.daemon.queue import Queue
    from ecosched.scheduler.jobs.job import Kind
    from ecosched.system.home import Home

    queue = Queue(Home.find())
    if queue.store.get(job_id).kind != Kind.SCHEDULE:
        raise InputError(f"Job {job_id} is not a schedule.", "`ecosched schedules` lists them.")
    cancel(queue, job_id)
    control.advance_and_print(job_id, as_json, until=lambda job: False)
