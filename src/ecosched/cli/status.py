"""`status`: one word for a workflow tool."""

import click

from ecosched.cli import console
from ecosched.cli.console import client, print_json, session
from ecosched.scheduler.jobs.job import Outcome


@click.command()
@click.argument("job_id", metavar="ID")
@console.as_json
def status(job_id: str, as_json: bool) -> None:
    """Print running, success or failed, for a workflow tool.

    These are Snakemake's words, so a job that waits for its window counts as running.

    \b
    Example:
      ecosched status 3
    """
    session()
    job = client().job(job_id)
    words = {None: "running", Outcome.SUCCEEDED: "success"}
    word = words.get(job.record.outcome, "failed")
    print_json({"id": job.id, "status": word}) if as_json else click.echo(word)
