"""Keeping the user company during a pilot."""

import signal
import time

import click

from ecosched.cli import handover, session
from ecosched.errors import EcoschedError, InputError
from ecosched.formats import units
from ecosched.reports.render.terminal import harmless, paragraph
from ecosched.scheduler.daemon import control
from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.jobs.job import Job, Outcome, State
from ecosched.scheduler.jobs.records import LOCAL
from ecosched.tracker.progress.counters import without_escapes
from ecosched.tracker.records import PilotSpec
from ecosched.tracker.run.folder import Status, last_lines, read_status

_ERROR_LINES = 20
# What the throwaway view, rather than the job, can cause.
_VIEW_ERRORS = (
    "cross-device link",
    "Value too large",
    "Read-only file system",
    "could not isolate",
)


def announce(spec: PilotSpec, site: str) -> None:
    if site != LOCAL:
        lines = [
            f"Pilot: it runs on {site}, over a throwaway view of the working directory. Other "
            "files there, such as a hard-coded checkpoint path, may NOT be protected."
        ]
    elif spec.isolation == "overlay":
        lines = ["Pilot: what it writes to your files is discarded; download caches are kept."]
    else:
        lines = [
            "Pilot: without user namespaces it runs on a copy (up to "
            f"{units.size(spec.copy_limit_bytes)}) of the working directory and the paths in the "
            "arguments. Your other files, such as a hard-coded checkpoint path, are NOT protected."
        ]
    lines.append("Effects outside files (uploads, database writes) will happen twice.")
    click.echo(paragraph("\n".join(lines)), err=True)


def _seen(status: Status) -> str:
    return status.progress.describe() if status.progress else "no progress seen yet"


def attend(queue: Queue, job: Job) -> Job:
    """Show the pilot's progress until it ends."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console, since = Console(stderr=True), time.time()
    columns = (
        TextColumn("Piloting"),
        BarColumn(30),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    with Progress(*columns, console=console, redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task("starting", total=1.0)
        for latest in session.watch(queue, job):
            job = latest
            if job.state != State.PILOTING or handover.is_cut_off(job, since, queue.home):
                break
            if job.site != LOCAL and not job.run_name:
                bar.update(task, completed=0.0, description="waiting for its turn on the site")
            if status := read_status(queue.folder(job).run()):
                share = min(status.elapsed_s / max(status.target_s or 0, 0.1), 0.99)
                bar.update(task, completed=share, description=_seen(status))
        bar.update(task, completed=1.0)
    return job


def withdraw(queue: Queue, job: Job) -> None:
    """Stop a job that was not accepted, and leave no trace of it."""
    assert job.id is not None
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if queue.store.get(job.id).state != State.DONE:
        control.cancel(queue, job.id)
        session.advance(queue)
        since = time.time()
        job = session.wait_until(queue, job, lambda j: handover.is_cut_off(j, since, queue.home))
    if not job.is_underway:  # or else it is cancelled once its site answers
        with queue.exclusive():
            queue.discard(job)


def failure(queue: Queue, job: Job) -> EcoschedError:
    """Why a pilot gave no estimate. Shows the end of a crashed pilot's output."""
    run = queue.folder(job).run()
    result = run.result()
    if job.outcome == Outcome.FAILED and job.exit_code is None and job.pilot:
        return InputError(job.reason, "Nothing was queued.")
    lines = [without_escapes(line) for line in last_lines(run.output, _ERROR_LINES)]
    for line in lines:
        click.echo(f"  | {harmless(line.expandtabs())}", err=True)
    remedy = "Nothing was queued. Mend the job, or skip the pilot with --duration."
    if any(sign in line for line in lines for sign in _VIEW_ERRORS):
        remedy = (
            "Nothing was queued. The pilot's throwaway view may be the cause: skip the pilot with "
            "--duration, or try `ecosched config set pilot_isolation copy`."
        )
    elif job.site != LOCAL and (not result or result.ending != "exited"):
        remedy = "Nothing was queued."
    elif not result or result.ending in ("lost", "cancelled"):
        return EcoschedError(
            "The pilot was stopped from outside.", "Nothing was queued; submit again."
        )
    return EcoschedError(job.reason, remedy)
