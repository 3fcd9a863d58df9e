"""Freeing the space that finished jobs take. Their figures are in the queue, and stay."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ecosched.formats.units import DAY_S
from ecosched.scheduler.accounting import spans
from ecosched.scheduler.jobs.job import Job, Outcome, State
from ecosched.scheduler.jobs.store import Store
from ecosched.system.atomic import remove_tree
from ecosched.tracker.run.folder import RunDir
from ecosched.tracker.workspace import old_snapshot, working_copy
from ecosched.tracker.workspace.snapshot import Snapshot

_STRAY_AFTER_S = DAY_S  # a submission writes its folder before its row


@dataclass(frozen=True)
class Cleaned:
    job_ids: list[int]
    freed_bytes: int


def _size_bytes(path: Path) -> int:
    inside = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    size_bytes = 0
    for file in inside if path.is_dir() else [path]:
        with suppress(OSError):
            size_bytes += file.lstat().st_size
    return size_bytes


def _may_hold_output(job: Job, frozen: str) -> bool:
    """Only version 0.1 ran jobs in the snapshot. One cut short may also have left links there."""
    cut_short = job.outcome != Outcome.SUCCEEDED and job.started_at is not None
    return not Snapshot.load(frozen) and (cut_short or old_snapshot.holds_output(frozen))


def _disposable(store: Store, job: Job, in_use: set[str | None]) -> Iterator[Path]:
    folder = store.folder(job)
    yield from (folder.launch_file, folder.stdin_file)
    yield from folder.path.glob("replaced*")  # by a site's results
    spared = folder.snapshot.parent != folder.path or job.key in in_use
    if job.spec.snapshot and not spared and not _may_hold_output(job, str(folder.snapshot)):
        yield folder.snapshot
    for spec_file in folder.path.glob("*/spec.json"):
        run = RunDir(spec_file.parent)
        if run.path != folder.snapshot and not run.is_supervised():
            yield from (run.output, run.errors, run.supervisor_log, run.hook_folder)
            yield run.mlflow_file
            yield run.path / working_copy.PILOTS_COPY
            yield from run.path.glob("**/samples*.csv")


def _strays(store: Store, known: set[str], now: float) -> Iterator[Path]:
    """Folders of submissions that were killed before they were stored."""
    for path in store.home.jobs.glob("*"):
        # One with a run in it belongs to a queue that was moved away, and is its only record.
        never_ran = not any(path.glob("run-*")) and path.name not in known
        if never_ran and now - path.stat().st_mtime > _STRAY_AFTER_S:
            yield path


def clean(store: Store, ended_before: float, now: float, dry_run: bool) -> Cleaned:
    job_ids, freed_bytes = [], 0

    def remove(paths: list[Path]) -> int:
        size_bytes = sum(map(_size_bytes, paths))
        for path in () if dry_run else paths:
            remove_tree(path) if path.is_dir() else path.unlink(missing_ok=True)
        return size_bytes

    jobs, live = store.jobs(finished_too=True), store.live()
    recent = (job for job in jobs if job.spec.snapshot and (job.finished_at or 0) > ended_before)
    retriable = (job for job in recent if store.folder(job).launch_file.exists())
    in_use = {job.captured.snapshot_of for job in (*live, *retriable)}
    for job in jobs:
        if job.state != State.DONE or (job.finished_at or 0) > ended_before:
            continue
        if job.spec.snapshot and not dry_run:  # a site may never have answered for it
            folder = store.folder(job)
            if copy := working_copy.WorkingCopy.of(str(folder.snapshot)):
                for run in (*folder.path.glob("run-*"), *folder.path.glob("pilot-*")):
                    copy.leave(run, unless_in_use=True)
        if paths := [path for path in _disposable(store, job, in_use) if path.exists()]:
            with store.exclusive():  # or a retry could lose its environment
                if store.get(job.id).revision == job.revision:
                    if not dry_run:
                        with suppress(OSError):  # a full disk is a reason to clean
                            spans.keep(job, store.folder(job))
                    freed_bytes += remove(paths)
                    job_ids.append(job.id)
    freed_bytes += remove(list(_strays(store, {job.key for job in (*jobs, *live)}, now)))
    return Cleaned(job_ids, freed_bytes)
