"""Launching a run through Slurm. One `squeue` serves every run of a visit.

A job is known by the path of its batch file, so one whose `sbatch` never answered is found again.
Were it submitted twice all the same, only one could win the run's claim.
"""

import math
import os
import re
import shlex
import subprocess
import time
from dataclasses import replace
from typing import NamedTuple

from ecosched.scheduler.backends.far.folder import SiteRun
from ecosched.scheduler.backends.far.processes import RUNNER, set_start
from ecosched.scheduler.backends.protocol import News
from ecosched.system import atomic
from ecosched.tracker.records import RunResult
from ecosched.tracker.run.folder import last_lines

_TIMEOUT_S = 60
_SHARED_DISK_LAG_S = 65.0  # NFS can hide a new file for a minute
ENDINGS = {
    "CANCELLED": "was cancelled in Slurm, by someone else",
    "TIMEOUT": "reached its Slurm time limit",
    "DEADLINE": "could not meet its Slurm deadline",
    "NODE_FAIL": "lost a node",
    "BOOT_FAIL": "lost a node",
    "PREEMPTED": "was preempted by Slurm",
    "OUT_OF_MEMORY": "ran out of the memory that Slurm gave it",
}
_OVER = {*ENDINGS, "COMPLETED", "FAILED"}
_DUE_TO = {"TIME LIMIT": "TIMEOUT", "NODE FAILURE": "NODE_FAIL", "PREEMPTION": "PREEMPTED"}
_NOTICE = re.compile(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]*[A-Z]))?")
_PASSING = re.compile(
    r"timed out|unable to contact|zero bytes|connect|temporarily|try again|munge|"
    r"message receive|MaxSubmit",
    re.IGNORECASE,
)


class Listed(NamedTuple):
    id: str
    state: str
    reason: str


class SlurmError(Exception):
    @property
    def is_refusal(self) -> bool:
        return "sbatch:" in str(self) and not _PASSING.search(str(self))


def ask(*command: str) -> str:
    # These variables would filter the list.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_S,
            env=environment,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} timed out") from None
    except OSError as error:
        raise SlurmError(f"{command[0]} cannot be run ({error.strerror})") from None
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").split())
        raise SlurmError(said[-400:] or f"{command[0]} gave no answer")
    return os.fsdecode(done.stdout)


def trouble_with(partition: str | None) -> str | None:
    try:
        known = ask("sinfo", "-h", "-a", "-o%R").split()
    except SlurmError as error:
        return f"Slurm does not answer: {error}"
    if partition and not set(partition.split(",")) <= set(known):
        return f"No partition is named {partition}: {', '.join(known)}"
    return None


def _begin(start_at: float) -> str:
    """In seconds since 1970, the one form that means the same in every time zone."""
    return f"uts{math.ceil(start_at)}" if start_at > time.time() else "now"


class Slurm:
    def __init__(self, runs: list[SiteRun]) -> None:
        self.trouble: str | None = None
        # Read first: only a job that was known before the list was made can be missing from it.
        self._ids: dict[str, str | None] = {r.name: atomic.read_json(r.slurm_file) for r in runs}
        self._listed: dict[str, list[Listed]] = {}
        try:
            listing = ask("squeue", "-h", "-a", "-tall", f"-u{os.getuid()}", "-o%i|%T|%r|%o")
        except SlurmError as error:
            self.trouble = f"Slurm does not answer: {error}"
            return
        for line in listing.split("\n"):
            if len(cells := line.split("|", 3)) == 4 and cells[3].endswith("/batch.sh"):
                self._listed.setdefault(cells[3].split("/")[-2], []).append(Listed(*cells[:3]))

    def _jobs(self, run: SiteRun) -> list[Listed]:
        """The one that won the claim, or else all that may yet."""
        jobs, began = self._listed.get(run.name, []), atomic.read_json(run.began_file)
        return [job for job in jobs if job.id == began["slurm_id"]] if began else jobs

    def _unfinished(self, run: SiteRun) -> list[Listed]:
        return [job for job in self._jobs(run) if job.state not in _OVER]

    def tend(self, run: SiteRun, start_at: float | None) -> None:
        if self.trouble:
            return
        try:
            if unfinished := self._unfinished(run):
                run.missed_file.unlink(missing_ok=True)
                if not self._ids[run.name]:
                    atomic.write_json(run.slurm_file, unfinished[0].id)
                if start_at is not None and not run.has_started():
                    self._move(run, unfinished, start_at)
            elif self._ids[run.name] or self._jobs(run) or run.has_started():
                self._conclude(run)
            elif start_at is not None:
                self._submit(run, start_at)
        except SlurmError as error:
            self.trouble = f"Slurm does not answer: {error}"

    def _submit(self, run: SiteRun, start_at: float) -> None:
        order = run.order()
        assert order
        lines = ["#!/bin/sh", *order.directives, f"exec {shlex.join([*RUNNER, str(run.path)])}\n"]
        run.batch_file.write_bytes(os.fsencode("\n".join(lines)))
        set_start(run, start_at)
        log = str(run.slurm_log).replace("%", "%%")
        ours = [f"--begin={_begin(start_at)}", f"--output={log}", f"--error={log}", "--chdir=/"]
        # A requeued job would start from the top, unasked.
        options = [*order.sbatch_options, *ours, "--no-requeue", "--open-mode=append", "--parsable"]
        try:
            reply = re.search(r"^(\d+)(;.*)?$", ask("sbatch", *options, str(run.batch_file)), re.M)
        except SlurmError as error:
            if not error.is_refusal:
                raise
            if run.withdraw():
                cause = str(error).replace("sbatch: error: ", "")
                run.write_result(
                    RunResult("not_started", time.time(), None, f"Slurm refused it: {cause}")
                )
            return
        if reply:
            atomic.write_json(run.slurm_file, reply[1])

    def _move(self, run: SiteRun, jobs: list[Listed], start_at: float) -> None:
        told = run.start()
        if told and told[0] == start_at:
            return
        for job in (job for job in jobs if job.state == "PENDING"):
            try:
                ask("scontrol", "update", f"JobId={job.id}", f"StartTime={_begin(start_at)}")
            except SlurmError as error:
                if "no longer pending" not in str(error):
                    raise
            else:
                set_start(run, start_at)

    def _conclude(self, run: SiteRun) -> None:
        """Slurm is done with it, and it has left no result."""
        if run.result():
            return
        job, said = next(iter(self._jobs(run)), None), "".join(last_lines(run.slurm_log, 1))
        detail = f"Slurm ended it as {job.state} ({said or job.reason})" if job else ""
        if run.withdraw():
            forgotten = said or "Slurm no longer knows it, so it was cancelled or dropped there"
            return run.write_result(
                RunResult("not_started", time.time(), None, detail or forgotten)
            )
        if not run.missed_file.exists():
            run.missed_file.touch(0o600)
        elif time.time() - run.missed_file.stat().st_mtime > _SHARED_DISK_LAG_S:
            last = run.last_sample()
            run.write_result(RunResult("lost", last.time if last else time.time(), None, detail))

    def is_alive(self, run: SiteRun) -> bool:
        return bool(self.trouble) or any(j.state != "PENDING" for j in self._unfinished(run))

    def release(self, run: SiteRun) -> bool:
        waiting = [job.id for job in self._listed.get(run.name, []) if job.state == "PENDING"]
        try:
            if waiting:
                ask("scancel", *waiting)
        except SlurmError as error:
            self.trouble = f"Slurm does not answer: {error}"
        return bool(waiting)

    def describe(self, run: SiteRun, news: News) -> News:
        job = next(iter(self._unfinished(run) or self._jobs(run)), None)
        state = job.state if job else None
        # Slurm forgets a job within minutes, but its notice stays in the log.
        notice = _NOTICE.search("\n".join(last_lines(run.slurm_log, 20)))
        if notice and state not in ENDINGS:
            state = _DUE_TO.get(notice[1], "CANCELLED")
        began = atomic.read_json(run.began_file) or {}
        return replace(
            news,
            slurm_id=began.get("slurm_id") or atomic.read_json(run.slurm_file),
            slurm_reason=job.reason if job and state == "PENDING" else None,
            slurm_ending=state if state in ENDINGS else None,
        )
