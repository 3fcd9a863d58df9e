"""`queue`, `show`, `logs` and `wait`."""

import io
import sys
import time

import click

from ecosched.cli import options, results
from ecosched.cli.options import JOB_ID, print_json


@click.command()
@click.option("--all", "finished_too", is_flag=True, help="Finished jobs too.")
@click.option("--watch", is_flag=True, help="A live view, until no job is left or Ctrl-C.")
@click.option("--every", metavar="D", default="2s", help="How often it is redrawn. Default: 2s.")
@options.as_json
def queue(finished_too: bool, watch: bool, every: str, as_json: bool) -> None:
    """List the jobs. A ~ marks a prediction.

    \b
    Example:
      ecosched queue --all
    """
    from ecosched.cli import session
    from ecosched.reports.figures.view import JobView
    from ecosched.reports.render import documents
    from ecosched.reports.render.listings import queue

    if watch and (as_json or finished_too):
        raise click.UsageError("--watch cannot go with --json or --all.")
    jobs = session.open_queue()
    if watch:
        from ecosched.cli import watching
        from ecosched.formats.times import parse_duration

        return watching.watch(jobs, parse_duration(every, "--every"))
    views = [JobView.of(jobs, job) for job in jobs.store.jobs(finished_too)]
    if as_json:
        print_json({"jobs": [documents.job_document(view) for view in views]})
    elif views:
        click.echo(queue(views, time.time()))
    elif finished_too:
        click.echo("No jobs yet. Start with `ecosched submit train.py`.")
    else:
        click.echo("No unfinished jobs. `ecosched queue --all` lists finished ones too.")


@click.command()
@click.argument("job_id", type=JOB_ID, metavar="ID")
@results.offline
@options.as_json
def show(job_id: int, offline: bool, as_json: bool) -> None:
    """Show one job, why it has its window, and its history.

    \b
    Example:
      ecosched show 3
    """
    from ecosched.cli import reporting, session
    from ecosched.reports.figures.view import JobView
    from ecosched.reports.render import documents, text

    jobs = session.open_queue()
    [job] = reporting.settled(jobs, [jobs.store.get(job_id)], offline)
    view, events = JobView.of(jobs, job, look_ahead=True), jobs.store.events(job)
    if as_json:
        print_json(documents.job_document(view, events))
    else:
        click.echo(text.details(view, events))


@click.command()
@click.argument("job_id", type=JOB_ID, metavar="ID")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job ends.")
@click.option("--pilot", is_flag=True, help="The pilot's output instead.")
@options.as_json
def logs(job_id: int, follow: bool, pilot: bool, as_json: bool) -> None:
    """Print a job's output.

    \b
    Example:
      ecosched logs 3 -f
    """
    from ecosched.cli import session
    from ecosched.scheduler.jobs.job import State

    jobs = session.open_queue()
    job = jobs.store.get(job_id)
    collected = io.BytesIO()
    sink = collected if as_json else sys.stdout.buffer
    if follow and job.state == State.PILOTING:
        job = session.wait_until(jobs, job, lambda job: job.state != State.PILOTING)
    if pilot or (job.request.pilot and not job.estimate):
        latest = max(
            jobs.folder(job).path.glob("pilot-*"), key=lambda p: int(p.name[6:]), default=None
        )
        if latest:
            session.Tail(jobs.folder(job).run(latest.name).output, sink).copy()
    else:
        last_run = jobs.folder(job).run(f"run-{job.attempt}")
        if job.started_at is None:
            click.echo(f"Job {job_id} has not started.", err=True)
        elif job.state == State.DONE and not last_run.output.exists():
            click.echo(f"No output is kept for job {job_id}.", err=True)
        tails = session.output_tails(jobs, job, sink, sink)
        if follow:
            session.follow(jobs, job, tails)
        for tail in tails:
            tail.copy()
    if as_json:
        print_json({"id": job_id, "output": collected.getvalue().decode(errors="replace")})


@click.command()
@click.argument("job_ids", type=JOB_ID, nargs=-1, required=True, metavar="ID...")
@options.as_json
def wait(job_ids: tuple[int, ...], as_json: bool) -> None:
    """Wait for jobs to end. Exits 0 only if all succeeded.

    \b
    Example:
      ecosched wait 3 4 && echo both done
    """
    from ecosched.cli import session
    from ecosched.reports.figures.view import JobView
    from ecosched.reports.render import documents, terminal
    from ecosched.scheduler.jobs.job import Outcome

    jobs = session.open_queue()
    known = [jobs.store.get(job_id) for job_id in job_ids]  # a wrong id fails before any waiting
    ended = [session.wait_until(jobs, job) for job in known]
    if as_json:
        print_json({"jobs": [documents.job_document(JobView.of(jobs, job)) for job in ended]})
    else:
        for job in ended:
            why = f" {job.reason}" if job.outcome in (Outcome.FAILED, Outcome.LOST) else ""
            click.echo(terminal.paragraph(f"Job {job.id}: {job.outcome}.{why}"))
    sys.exit(0 if all(job.outcome == Outcome.SUCCEEDED for job in ended) else 1)
