"""One machine's queue: observe, reconcile, apply.

- Whoever changes a job holds the tick lock, so slots are never handed out twice. The daemon
  ticks on time; a command ticks after its own change, and recovery is just the next tick.
- A run's spec is on disk before its row says that it runs, and the row before its supervisor
  starts. A crash in between leaves a state that the next tick carries on from.
- A row says whether its job should rest, and each tick makes the run agree. So a pause or a
  resumption that a crash cut short is finished by the next tick.
- Only the host that owns the queue ticks: pids mean nothing on another that shares the home.
"""

import logging
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ecosched import config
from ecosched.errors import EcoschedError, InputError
from ecosched.formats import hours
from ecosched.formats.times import local_zone
from ecosched.scheduler.accounting import budgets
from ecosched.scheduler.admission import edits, schedules
from ecosched.scheduler.daemon import endings, notifier
from ecosched.scheduler.daemon.reconcile import Action, Seen, Verb, reconcile
from ecosched.scheduler.jobs import dependencies, moves
from ecosched.scheduler.jobs.folder import JobFolder
from ecosched.scheduler.jobs.job import Job, Kind, Outcome, State
from ecosched.scheduler.jobs.records import Capacity, Share
from ecosched.scheduler.jobs.store import Store, StoreError
from ecosched.scheduler.planning.replanning import Replanner
from ecosched.system import locks
from ecosched.system.atomic import remove_tree
from ecosched.system.home import Home
from ecosched.tracker.meters import hardware, nvidia
from ecosched.tracker.run.folder import RunDir, next_part

_log = logging.getLogger(__name__)


class Queue:
    def __init__(self, home: Home, in_service: bool = False) -> None:
        self.home = home
        self._in_service = in_service
        self.store = Store(home.database)
        self.replanner = Replanner(home, self.store)
        self._config = config.Config()
        self._gpus: list[nvidia.Gpu] = []

    def folder(self, job: Job) -> JobFolder:
        return JobFolder(self.home, job)

    @property
    def gpus(self) -> list[nvidia.Gpu]:
        # Asking wakes a laptop's GPU, so ask again only while the driver has not come up.
        self._gpus = self._gpus or nvidia.list_gpus()
        return self._gpus

    def machine(self) -> Capacity:
        try:
            self._config = config.load(self.home.config)
        except InputError as error:  # a slip in the config file must not stall tonight's jobs
            _log.warning("%s", error.cause)
        settings, available = self._config, None
        if settings.available_hours:
            # Not this process's zone, which may differ between the daemon and each command.
            jobs = self.store.live()
            zone = jobs[-1].request.zone() if jobs else local_zone()
            available = hours.parse(settings.available_hours, "available_hours", zone)
        cpus, memory_gb = hardware.usable_cpus(), hardware.memory_bytes() / 1e9
        return Capacity(
            min(cpus, settings.max_cpus or cpus),
            [gpu.uuid for gpu in self.gpus],
            min(memory_gb, settings.max_memory_gb or memory_gb),
            available,
        )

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
            try:
                yield
            finally:
                changes, self.store.state_changes = self.store.state_changes, []
                notifier.announce(self.home, changes)

    def tick(self) -> list[Job]:
        """Do all that is due. Returns the jobs that are not finished."""
        with self.exclusive():
            machine = self.machine()
            self._clear_abandoned()
            # One transaction, so that no reader sees a job between its pilot and its plan.
            with self.store.transaction():
                self._bring_up_to_date(machine)
            actions = self._reconcile(machine)
            if missed := next((a.job for a in actions if a.verb == Verb.REPLAN), None):
                self.attempt("plan", partial(self.replanner.replan, machine, time.time(), missed))
                actions = self._reconcile(machine, may_replan=False)
            for action in actions:
                what = f"{action.verb.name.lower()} job {action.job.id}"
                self.attempt(what, partial(self._apply, action))
            return self.store.live()

    def _bring_up_to_date(self, machine: Capacity) -> None:
        for job in self.store.live():
            if job.slot and endings.observe(self.folder(job).run()) == Seen.OVER:
                self.attempt(f"settle job {job.id}", partial(self.settle, job, machine))
        for job in self.store.live():
            if job.state == State.WAITING and job.next_tick and job.next_tick <= time.time():
                work = partial(schedules.tick, self, job, machine, time.time())
                self.attempt(f"tick schedule {job.id}", work)
        dependencies.end_the_stranded(self.store)
        self.attempt("plan", partial(self.replanner.replan, machine, time.time()))

    def _reconcile(self, machine: Capacity, may_replan: bool = True) -> list[Action]:
        jobs = self.store.live()
        seen = {job.key: endings.observe(self.folder(job).run()) for job in jobs if job.slot}
        return reconcile(jobs, seen, machine, time.time(), may_replan)

    def needs_tick(self, job: Job) -> bool:
        if not job.slot:
            return False
        seen = endings.observe(self.folder(job).run())
        just_frozen = seen == Seen.FROZEN and job.state == State.RUNNING
        return just_frozen or seen in (Seen.UNSUPERVISED, Seen.OVER)

    def _clear_abandoned(self) -> None:
        """Clear away estimates whose command has gone."""
        for job in self.store.live():
            if job.kind != Kind.ESTIMATE or locks.is_locked(self.folder(job).owner_lock):
                continue
            if not job.is_underway:
                self.discard(job)
            elif not job.cancel_requested:
                self.store.change(job, None, cancel_requested=True)

    def attempt(self, what: str, work: Callable[[], object]) -> None:
        """One job's trouble must not hold up the rest; a later tick tries it again."""
        try:
            work()
        except StoreError:
            raise
        except Exception:
            _log.exception("Could not %s", what)

    def _apply(self, action: Action) -> None:
        job, run = action.job, self.folder(action.job).run()
        why = ", as you asked" if job.held else ", as planned"
        if action.verb == Verb.SUPERVISE:
            self._supervise(run)
        elif action.verb == Verb.STOP:
            if not (asked := run.stop_request()) or asked.handlers_only:
                run.request_stop(signal.SIGTERM)
        elif action.verb == Verb.CHECKPOINT and (checkpoint := job.request.checkpoint):
            # The row first: without it, the run's ending would read as a cancellation.
            if not job.checkpointing:
                self.store.change(job, f"Signalled to checkpoint{why}.", checkpointing=True)
            if not run.stop_request():
                run.request_stop(checkpoint.signal_number, checkpoint.grace_s, handlers_only=True)
        elif action.verb == Verb.FREEZE:
            run.request_pause()
        elif action.verb == Verb.MARK_PAUSED and job.slot:
            run.request_pause()
            kept = replace(job.slot, cpus=0)
            self.store.change(job, f"Paused{why}.", state=State.PAUSED, slot=kept)
        elif action.verb == Verb.THAW:
            if action.slot:
                self.store.change(job, "Resumed.", state=State.RUNNING, slot=action.slot)
            run.request_resume()
        elif action.verb == Verb.LAUNCH and action.slot:
            self.launch(job, action.slot)

    def launch(self, job: Job, slot: Share, stdin: bool = False) -> Job:
        folder, name, event = self.folder(job), f"run-{job.attempt}", "Started."
        values: dict[str, Any] = {"slot": slot, "state": State.RUNNING}
        if job.state == State.PILOTING:
            name, event = f"pilot-{job.attempt}", "Pilot started."
            values |= {"state": State.PILOTING, "reason": "The pilot is running."}
        else:
            edited = edits.warnings(job.request.digests)
            values["warnings"] = list(dict.fromkeys(job.warnings + edited))
            values["started_at"] = job.started_at or time.time()
        if job.state == State.PAUSED and job.run_name:
            name, event = next_part(job.run_name), "Restarted."
        folder.run(name).write_spec(endings.spec_for(job, folder, slot))
        job = self.store.change(job, event, run_name=name, **values)
        self._supervise(folder.run(name), stdin)
        return job

    def _supervise(self, run: RunDir, stdin: bool = False) -> None:
        # Left to the service's next tick where there is one: logout may end all that we start.
        if stdin or self._in_service or not locks.is_locked(self.home.service_lock):
            endings.supervise(run, stdin)

    def settle(
        self, job: Job, machine: Capacity, verdict: tuple[Outcome, str] | None = None
    ) -> None:
        """Record an ended run. A `verdict` is a site's, which knows better how it ended."""
        folder = self.folder(job)
        values = endings.conclude(job, folder, machine.cpus if job.slot else sys.maxsize, verdict)
        if job.siting and job.state == State.PILOTING:
            values = moves.after_pilot(job, values)
            if values.get("state") == State.PILOTING:  # the next site's pilot needs the name
                folder.run().path.rename(folder.path / f"pilot@{job.attempt}@{job.site}")
        if "state" not in values:
            values |= self.admitted(job.with_values(values), machine)
            if reason := budgets.refusal(job.with_values(values)):
                values |= {"state": State.DONE, "outcome": Outcome.OVER_BUDGET, "reason": reason}
                values |= {"planned_start": None, "finished_at": time.time()}
        events = {State.PAUSED: "Paused: it has exited.", State.WAITING: "Pilot finished."}
        events[State.PILOTING] = f"Pilot finished on {job.site}."
        job = self.store.change(job, events.get(values["state"]) or values["reason"], **values)
        if job.outcome == Outcome.SUCCEEDED:
            folder.launch_file.unlink(missing_ok=True)

    def admitted(self, job: Job, machine: Capacity) -> dict[str, Any]:
        """The columns for a job that has its estimate. One that will run gets its place later."""
        if job.kind == Kind.SCHEDULE:
            return schedules.upcoming(self, job, machine, time.time())
        if job.kind == Kind.ESTIMATE:
            return self.replanner.preview(job, machine, time.time())
        if job.estimate:
            return {"state": State.WAITING, "reason": ""}
        start = max(time.time(), job.request.not_before or 0)
        reason = "It has no estimate, so it starts as soon as it can."
        return {"state": State.WAITING, "planned_start": start, "reason": reason}

    def discard(self, job: Job) -> None:
        """Forget a job that was never accepted."""
        self.store.remove(job)
        remove_tree(self.folder(job).path)
