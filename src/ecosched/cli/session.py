"""A command's hold on the queue: keeping it moving, following a job, printing it."""

import gc
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import click

from ecosched.cli.options import print_json
from ecosched.reports.figures.view import JobView
from ecosched.reports.render import documents
from ecosched.reports.render.terminal import remarks
from ecosched.scheduler.daemon import background, upkeep
from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.jobs.job import Job, Kind, State
from ecosched.scheduler.jobs.store import StoreError
from ecosched.scheduler.sites import couriers
from ecosched.system.home import Home
from ecosched.tracker.run.folder import next_part

_POLL_S = 0.02
_SLOWEST_POLL_S = 0.5
_CHUNK_BYTES = 1 << 20
_KEPT_BY_THE_DAEMON = (Kind.QUEUED, Kind.SCHEDULE)


def advance(queue: Queue) -> None:
    """Do what is due now, and leave a daemon behind if any of the queue's work remains."""
    jobs = queue.tick()
    upkeep.nudge(queue, jobs)
    couriers.nudge(queue.home, jobs, eager=True)
    if any(job.kind in _KEPT_BY_THE_DAEMON for job in jobs):
        background.ensure_running(queue.home)


def revive(queue: Queue) -> None:
    if not background.is_running(queue.home) and queue.store.live() and not queue.foreign_owner():
        advance(queue)


def open_queue() -> Queue:
    queue = Queue(Home.find())
    gc.freeze()  # or loading a long queue sets off a search through all that was imported
    try:
        revive(queue)
    except (OSError, StoreError) as error:  # a full or read-only disk must not withhold reports
        cause = error.cause if isinstance(error, StoreError) else error
        print_warnings([f"The queue can be read, but its jobs cannot be started: {cause}"])
    if (queue.home.state / "sites").exists() and not queue.foreign_owner():
        couriers.nudge(queue.home, queue.store.live(), eager=True)
    return queue


def watch(queue: Queue, job: Job) -> Iterator[Job]:
    """The job as it changes, ending with the job once it is done."""
    assert job.id is not None
    job_id, seen, pause_s = job.id, b"", _POLL_S
    while True:
        if queue.needs_tick(job) and not queue.foreign_owner():
            advance(queue)
        elif job.kind in _KEPT_BY_THE_DAEMON:
            revive(queue)
        is_due = (job.planned_start or 0) <= time.time() or job.cancel_requested
        if couriers.is_served(job) and not queue.foreign_owner():
            couriers.nudge(queue.home, [job], eager=is_due)
        if (counter := queue.store.change_counter()) != seen:
            job, seen, pause_s = queue.store.get(job_id), counter, _POLL_S
        yield job
        if job.state == State.DONE:
            return
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.05, _SLOWEST_POLL_S / (5 if job.slot else 1))


def wait_until(queue: Queue, job: Job, reached: Callable[[Job], bool] = lambda job: False) -> Job:
    return next(j for j in watch(queue, job) if j.state == State.DONE or reached(j))


class Tail:
    """Copies what has been added to a log since the last call, through all parts of its run."""

    def __init__(self, path: Path, sink: BinaryIO) -> None:
        self._path, self._sink, self._offset = path, sink, 0

    def copy(self) -> None:
        while True:
            folder = self._path.parent
            following = folder.with_name(next_part(folder.name))
            moved_on = following.exists()  # first: by then this part has written all it will
            self._copy_part()
            if not moved_on:
                return
            self._path, self._offset = following / self._path.name, 0

    def _copy_part(self) -> None:
        if not self._path.exists():
            return
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            while chunk := file.read(_CHUNK_BYTES):
                self._offset += len(chunk)
                self._sink.write(chunk)
        self._sink.flush()


def output_tails(queue: Queue, job: Job, stdout: BinaryIO, stderr: BinaryIO) -> list[Tail]:
    run = queue.folder(job).run(f"run-{job.attempt}")
    return [Tail(run.output, stdout), Tail(run.errors, stderr)]


def follow(queue: Queue, job: Job, tails: list[Tail]) -> Job:
    sys.stdout.flush()
    for latest in watch(queue, job):
        job = latest
        for tail in tails:
            tail.copy()
    return job


def print_job(queue: Queue, job: Job, as_json: bool, message: str) -> None:
    if as_json:
        print_json(documents.job_document(JobView.of(queue, job)))
    else:
        click.echo(message)


def print_warnings(warnings: list[str]) -> None:
    for line in remarks(warnings, []):
        click.echo(line, err=True)
