"""One machine's queue: observe, reconcile, apply.

- Whoever changes a job holds the tick lock, so slots are never handed out twice. The daemon
  ticks on time; a command ticks after its own change, and recovery is just the next tick.
- A run's spec is on disk before its row says that it runs, and the row before its supervisor
  starts. A crash in between leaves a state that the next tick carries on from.
- Only the host that owns the queue ticks: pids mean nothing on another that shares the home.
"""

import logging
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ecosched import config, locks
from ecosched.errors import EcoschedError, InputError
from ecosched.home import Home
from ecosched.scheduler import budgets, edits, placement, runs
from ecosched.scheduler.folder import JobFolder
from ecosched.scheduler.jobs import Job, Kind, Outcome, State
from ecosched.scheduler.planner import Machine
from ecosched.scheduler.reconcile import Action, Seen, Verb, reconcile
from ecosched.scheduler.records import Slot
from ecosched.scheduler.store import Store, StoreError
from ecosched.tracker import hardware
from ecosched.tracker.isolation import remove_tree
from ecosched.tracker.meters import nvidia

_MOST_ROUNDS = 4
_log = logging.getLogger(__name__)


class Queue:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.store = Store(home.database)
        self._max_cpus: int | None = None
        self._gpus: list[nvidia.Gpu] = []

    def folder(self, job: Job) -> JobFolder:
        return JobFolder(self.home, job)

    @property
    def gpus(self) -> list[nvidia.Gpu]:
        # Asking wakes a laptop's GPU, so ask again only while the driver has not come up.
        self._gpus = self._gpus or nvidia.list_gpus()
        return self._gpus

    def machine(self) -> Machine:
        try:
            self._max_cpus = config.load(self.home.config).max_cpus
        except InputError as error:  # a slip in the config file must not stall tonight's jobs
            _log.warning("%s", error.cause)
        cpus = hardware.usable_cpus()
        return Machine(min(cpus, self._max_cpus or cpus), [gpu.uuid for gpu in self.gpus])

    def foreign_owner(self) -> str | None:
        """The other host that has unfinished work in this queue, if one has."""
        owner = self.store.owner()
        return owner if owner not in (None, socket.gethostname()) and self.store.live() else None

    def check_owner(self) -> None:
        if owner := self.foreign_owner():
            raise EcoschedError(
                f"This queue has unfinished jobs on the host {owner}.",
                "Use it from there, or set ECOSCHED_HOME to a folder for this host. If that "
                "host is gone or was renamed, run `ecosched daemon start --take-over`.",
            )

    @contextmanager
    def exclusive(self, take_over: bool = False) -> Iterator[None]:
        with locks.holding(self.home.tick_lock):
            if not take_over:
                self.check_owner()
            if self.store.owner() != socket.gethostname():
                self.store.set_owner(socket.gethostname())
            yield

    def tick(self) -> list[Job]:
        """Do all that is due. Returns the jobs that are not finished."""
        with self.exclusive():
            machine = self.machine()
            jobs = self._without_abandoned(self.store.live())
            for _ in range(_MOST_ROUNDS):
                seen = {job.key: runs.observe(self.folder(job).run()) for job in jobs if job.slot}
                actions = reconcile(jobs, seen, machine, time.time())
                # Ended runs go first: they free slots, and may move the plans of others.
                actions = [
                    a for a in actions if a.verb == Verb.SETTLE and self._try(a, machine)
                ] or [a for a in actions if a.verb != Verb.SETTLE and self._try(a, machine)]
                if actions:
                    jobs = self.store.live()
                if not any(action.verb in (Verb.SETTLE, Verb.REPLAN) for action in actions):
                    break
            return jobs

    def needs_tick(self, job: Job) -> bool:
        return job.slot is not None and runs.observe(self.folder(job).run()) != Seen.SUPERVISED

    def _without_abandoned(self, jobs: list[Job]) -> list[Job]:
        """Clear away estimates whose command has gone."""
        kept = []
        for job in jobs:
            if job.kind != Kind.ESTIMATE or locks.is_locked(self.folder(job).owner_lock):
                kept.append(job)
            elif not job.slot:
                self.discard(job)
            else:
                kept.append(
                    job
                    if job.cancel_requested
                    else self.store.change(job, None, cancel_requested=True)
                )
        return kept

    def _try(self, action: Action, machine: Machine) -> bool:
        """One job's trouble must not hold up the rest; a later tick tries it again."""
        try:
            self._apply(action, machine)
        except StoreError:
            raise
        except Exception:
            _log.exception("Could not %s job %s", action.verb.name.lower(), action.job.id)
            return False
        return True

    def _apply(self, action: Action, machine: Machine) -> None:
        job, run = action.job, self.folder(action.job).run()
        if action.verb == Verb.SETTLE:
            self._settle(job, machine)
        elif action.verb == Verb.SUPERVISE:
            runs.supervise(run)
        elif action.verb == Verb.STOP and not run.stop_request():
            run.request_stop(signal.SIGTERM)
        elif action.verb == Verb.REPLAN:
            values = self.placed(job, machine)
            self.store.change(job, f"Its window was missed. {values['reason']}", **values)
        elif action.slot:
            self.launch(job, action.slot)

    def placed(self, job: Job, machine: Machine) -> dict[str, Any]:
        grid = self.folder(job).grid()
        try:
            return placement.place(job, grid, self.store.live(), machine, time.time())
        except InputError as error:  # its intensity figures are gone; the job still has to run
            start = max(time.time(), job.request.not_before or 0)
            return {"state": State.WAITING, "planned_start": start, "reason": error.cause}

    def launch(self, job: Job, slot: Slot, stdin: bool = False) -> Job:
        piloting = job.state == State.PILOTING
        name = f"{'pilot' if piloting else 'run'}-{job.attempt}"
        folder = self.folder(job)
        folder.run(name).write_spec(runs.spec_for(job, folder, slot))
        values: dict[str, Any] = {"run_name": name, "slot": slot}
        if piloting:
            values["reason"] = "The pilot is running."
        else:
            warnings = job.warnings + edits.warnings(job.request.digests)
            values |= {"state": State.RUNNING, "started_at": time.time(), "warnings": warnings}
        job = self.store.change(job, "Pilot started." if piloting else "Started.", **values)
        runs.supervise(folder.run(name), stdin)
        return job

    def _settle(self, job: Job, machine: Machine) -> None:
        folder = self.folder(job)
        values = runs.conclude(job, folder, machine.cpus)
        if "state" not in values:
            values |= self.placed(job.with_values(values), machine)
            if reason := budgets.refusal(job.with_values(values)):
                values |= {"state": State.DONE, "outcome": Outcome.OVER_BUDGET, "reason": reason}
                values |= {"planned_start": None, "finished_at": time.time()}
        job = self.store.change(job, values["reason"], **values)
        if job.outcome == Outcome.SUCCEEDED:
            folder.launch_file.unlink(missing_ok=True)
        if job.state == State.DONE:
            self.move_up_crowded(machine)

    def move_up_crowded(self, machine: Machine) -> None:
        """A job has left, so the next few that it kept from their windows may do better."""
        now = time.time()
        crowded = [j for j in self.store.live() if j.state == State.WAITING and j.crowded]
        for job in sorted(crowded, key=lambda j: j.planned_start or 0)[: machine.cpus]:
            if (job.planned_start or 0) > now:
                values = self.placed(job, machine)
                if values["planned_start"] != job.planned_start:
                    self.store.change(
                        job, f"Moved, as a slot came free. {values['reason']}", **values
                    )

    def discard(self, job: Job) -> None:
        """Forget a job that was never accepted."""
        self.store.remove(job)
        remove_tree(self.folder(job).path)
