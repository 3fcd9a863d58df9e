"""The detached process that does all the talking to one site.

- A visit is one call to the site's agent, however many jobs it has. No lock is held meanwhile.
- An order is stored on one visit and launched on a later one, once its hand-over is on record.
- Silence changes no job's state.
"""

import math
import os
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ecosched.errors import EcoschedError, InputError
from ecosched.formats import units
from ecosched.scheduler.admission.offers import transfer_co2_g
from ecosched.scheduler.backends import transfer, transport
from ecosched.scheduler.backends.protocol import News, Parcel, Reply, Request, Wish
from ecosched.scheduler.backends.remote import Fetched
from ecosched.scheduler.backends.transport import Unreachable
from ecosched.scheduler.daemon import background
from ecosched.scheduler.daemon.endings import NOT_AGAIN
from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.daemon.reconcile import due_at, ready
from ecosched.scheduler.jobs import chains, transitions
from ecosched.scheduler.jobs.job import Job, Outcome, State
from ecosched.scheduler.jobs.records import Handover, Transfer
from ecosched.scheduler.jobs.store import Store
from ecosched.system import atomic, locks
from ecosched.system.home import Home
from ecosched.tracker.records import RunResult

_POLL_S = 0.2
_SOONEST_S, _WATCHED_S, _LATEST_S = 1.0, 3.0, 60.0  # between visits
_BACKING_OFF = 1.5
_INTEREST_HOLDS_S = 10.0
_MOST_PARCELS = 50  # in one visit


class _Sent(NamedTuple):
    job: Job
    handover: Handover
    size_bytes: int
    parcel: Parcel | None
    failure: str | None


class Courier:
    def __init__(self, queue: Queue, name: str) -> None:
        self._queue, self._store, self._name = queue, queue.store, name
        self.backend = queue.backends.remote(name)
        self._roots: dict[str, str] = {}  # the site's folder in full
        self._to_forget: list[str] = []

    def _jobs(self) -> list[Job]:
        return [job for job in self._store.live() if job.site == self._name and job.is_runnable]

    def _held(self) -> dict[str, Job]:
        return {job.siting.handover.name: job for job in self._jobs() if job.siting.handover}

    def _due(self) -> list[Job]:
        unsent = (job for job in ready(self._store.live()) if not (job.active_run or job.held))
        return [job for job in unsent if job.site == self._name]

    def _wish(self, job: Job) -> Wish:
        run, due = self._store.folder(job).run(job.active_run), due_at(job, time.time())
        have = {path.name: path.stat().st_size for path in run.logs if path.exists()}
        stop, paused = run.stop_request(), run.pause_file.exists()
        if job.cancel_requested:
            return Wish("stop", None, have, stop)
        if job.has_processes:
            return Wish("run", None, have, stop, paused, due if paused else None)
        if job.siting.moving_to or job.held:
            return Wish("withdraw", None, have)
        return Wish("run", due, have)

    def _pack(self, jobs: Sequence[Job], projects: dict[str, list[str]]) -> list[_Sent]:
        """Send the jobs' files. A project has one copy there, so its other snapshots must wait."""
        backend, site, sent = self.backend, self.backend.site, []
        for directory in dict.fromkeys(map(backend.directory_of, jobs)):
            group = [job for job in jobs if backend.directory_of(job) == directory]
            if (project := backend.project_of(group[0])) in projects:
                continue
            files_as_of, size_bytes, failure = time.time(), 0, None
            try:
                for job in group:
                    if job.spec.snapshot:
                        backend.lay_out(job, chains.predecessors(self._store, job))
                        files_as_of = time.time()
                if not site.shared:
                    if site.folder not in self._roots:
                        self._roots[site.folder] = transport.describe(site).root
                    projects[project], size_bytes = backend.send(group, self._roots[site.folder])
            except (InputError, transfer.Incomplete) as error:
                failure = error.cause
            for job in group:
                run_name = self._store.folder(job).next_run().path.name
                handover = Handover(os.urandom(8).hex(), run_name, files_as_of)
                try:
                    parcel = None if failure else backend.parcel(job)
                    sent.append(_Sent(job, handover, size_bytes // len(group), parcel, failure))
                except InputError as error:
                    sent.append(_Sent(job, handover, 0, None, error.cause))
        return sent

    def visit(self) -> bool:
        """Returns whether there is more to do at once."""
        due, projects = self._due()[:_MOST_PARCELS], dict[str, list[str]]()
        if not (due or self._held() or self._to_forget):
            return False
        backend = self.backend = self._queue.backends.remote(self._name)  # as the file now has it
        try:
            site = backend.site
        except InputError as error:
            raise Unreachable(error.cause) from None
        try:
            sent, unsent = self._pack(due, projects), None
        except Unreachable as error:  # perhaps only for rsync; the other jobs still want news
            if not self._held():
                raise
            sent, unsent = [], error.cause
        held = self._held()  # only now, since sending may have taken long
        orders = {each.handover.name: each.parcel for each in sent if each.parcel}
        wishes = {name: self._wish(job) for name, job in held.items()}
        request = Request("visit", projects, orders, wishes, self._to_forget)
        reply = transport.ask(site, request, transport.VISIT_TIMEOUT_S)
        self._roots[site.folder] = reply.root
        self._to_forget = self._to_forget if reply.trouble else []
        heard = {n: self._bring_home(job, reply.news[n], reply.root) for n, job in held.items()}
        reply = replace(reply, trouble=reply.trouble or unsent)
        backend.sites.note_reply(self._name, reply)
        self._to_forget += self._record(sent, heard, reply)
        return bool(sent or reply.more)

    def _bring_home(self, job: Job, news: News, root: str) -> tuple[News, Fetched]:
        self.backend.mirror(job, news)
        if news.stage in ("withdrawn", "gone"):
            return news, Fetched(warnings=self.backend.bring_back(job))
        try:
            return news, self.backend.fetch(job, news, root) if news.stage == "over" else Fetched()
        except EcoschedError as error:  # the next visit tries again
            trouble = f"It has ended, but its results are not back yet: {error.cause}"
            return replace(news, stage="running", trouble=trouble), Fetched()

    def _record(
        self, sent: Sequence[_Sent], heard: Mapping[str, tuple[News, Fetched]], reply: Reply
    ) -> list[str]:
        """Returns the runs that the site may now forget."""
        with self._queue.exclusive(), self._store.transaction():
            self._note_trouble(reply.trouble)
            now, planned = time.time(), (each.job for each in sent if each.job.plan)
            missed = (job for job in planned if now - (due_at(job, now) or now) > job.leeway_s)
            if late := next(missed, None):
                self._queue.replanner.replan(now, late)
            for each in sent:
                self._accept(each, each.failure or reply.stored[each.handover.name])
            for name, job in self._held().items():
                if name in heard:
                    self._learn(job, *heard[name])
            self._queue.catch_up()
            kept = {*self._held(), *(name for name, (_, got) in heard.items() if got.left_behind)}
        return [name for name in (*reply.stored, *heard) if name not in kept]

    def _note_trouble(self, trouble: str | None) -> None:
        advice = self.backend.sites.upgrade_advice(self._name)
        for job in self._jobs():
            changed = bool(trouble) != bool(job.siting.unreachable)
            how = f"is unreachable: {trouble}" if trouble else "answers again."
            siting = replace(job.siting, unreachable=trouble) if changed else job.siting
            event = f"{self._name} {how}" if changed else None
            job = self._store.apply(transitions.heard(job, siting, event, filter(None, [advice])))
            if trouble and job.state == State.PILOTING and not job.active_run:
                others = (
                    o.site for o in siting.open_offers if o.site != job.site and not o.piloted
                )
                capacity_of = self._queue.backends.capacity
                if site := next((s for s in others if not capacity_of(s).unreachable), None):
                    self._store.apply(transitions.pilot_diverted(job, site))

    def _with_transfer(self, job: Job, size_bytes: int) -> Transfer:
        so_far, sites = job.siting.transfer, [offer.site for offer in job.siting.offers]
        grids = [self._store.folder(job.on_site(site)).grid() for site in sites if size_bytes]
        co2_g = so_far.co2_g + transfer_co2_g(size_bytes, grids)
        return Transfer(so_far.size_bytes + size_bytes, co2_g)

    def _accept(self, sent: _Sent, failure: str | None) -> None:
        """Record a hand-over, unless the job has changed since it was packed."""
        job, was = self._store.find(sent.job.key), sent.job
        if not job or (job.state, job.attempt, job.site) != (was.state, was.attempt, was.site):
            return
        if failure or not sent.parcel:
            return self._end(
                job, Outcome.FAILED, f"It could not be sent to {self._name}. {failure}"
            )
        self._store.folder(job).run(sent.handover.run_name).write_spec(sent.parcel.spec)
        size = f" ({units.size(sent.size_bytes)})" if sent.size_bytes else ""
        moved, event = self._with_transfer(job, sent.size_bytes), f"Sent to {self._name}{size}."
        self._store.apply(transitions.handed_over(job, sent.handover, moved, event))

    def _end(self, job: Job, outcome: Outcome, reason: str) -> None:
        self._store.apply(transitions.ended(job, outcome, reason, time.time()))

    def _learn(self, job: Job, news: News, fetched: Fetched) -> None:
        store, handover = self._store, job.siting.handover
        assert handover
        run, gone = store.folder(job).run(handover.run_name), f"folder on {self._name} is gone"
        if news.stage == "withdrawn" and job.cancel_requested:
            self._end(job, Outcome.CANCELLED, "Cancelled.")
        elif news.stage == "withdrawn":
            store.apply(transitions.withdrawn(job))
        elif news.stage == "gone" and job.has_processes:
            run.write_result(RunResult("lost", time.time(), detail=f"its {gone}"))
        elif news.stage == "gone" and news.unstarted:
            self._end(job, Outcome.FAILED, f"Its {gone}, so it could not start.")
        elif news.stage == "gone":
            self._end(job, Outcome.LOST, f"Its {gone}, so whether it ran is unknown. {NOT_AGAIN}")
        elif news.stage == "unknown":
            siting = replace(job.siting, hindrance=news.trouble or f"Its {gone}.")
            store.apply(transitions.heard(job, siting, None))
        elif news.stage != "waiting" or self.backend.confirmation(news):
            is_new = news.stage == "waiting" and news.told is not None and handover.told is None
            is_first_part = job.state == State.WAITING
            siting = replace(
                job.siting,
                handover=replace(handover, told=news.told),
                slurm_id=news.slurm_id,
                hindrance=self.backend.hindrance(news),
                queue_wait_s=news.waited_s if is_first_part else job.siting.queue_wait_s,
                transfer=self._with_transfer(job, fetched.size_bytes),
                results_at=time.time() if news.stage == "over" else None,
            )
            event = self.backend.confirmation(news) if is_new else None
            job = store.apply(transitions.heard(job, siting, event, fetched.warnings))
            if not job.has_processes and (first := run.first_sample()):
                store.apply(transitions.started(job, handover.run_name, first.time, None))
            if news.stage == "over":  # it is then concluded as any run is
                run.write_result(self.backend.result(news))

    def _wishes(self) -> object:
        wishes = {name: self._wish(job) for name, job in self._held().items()}
        return wishes, [(job.key, job.state) for job in self._due()]

    def _interest_age_s(self) -> float:
        with suppress(OSError):
            return abs(time.time() - self.backend.interest.stat().st_mtime)
        return math.inf

    def is_wanted(self) -> bool:
        if self._store.foreign_owner() or not self._store.home.database.exists():
            return False
        if self._to_forget and not self.backend.sites.is_down(self._name):
            return True
        attended = self._interest_age_s() < _INTEREST_HOLDS_S
        return bool(self._jobs()) and (attended or background.is_running(self._store.home))

    def _rest(self, rest_s: float, wishes: object) -> bool:
        """Returns whether something has changed or come due. By wall time, as in the daemon."""
        began, seen = time.time(), None
        starts = (due_at(job, began) or 0 for job in self._held().values())
        next_start = min((at + 1 for at in starts if at + 1 > began), default=math.inf)
        while 0 <= (rested_s := time.time() - began) < rest_s:
            time.sleep(_POLL_S)
            if time.time() >= next_start:
                return True
            signs = self._store.change_counter(), atomic.stamp_of(self.backend.interest)
            if signs != seen and rested_s >= _SOONEST_S / 2:
                seen = signs
                if self._wishes() != wishes:
                    return True
            if rested_s >= _WATCHED_S and self._interest_age_s() < rested_s:
                break
        return False

    def serve(self) -> None:
        rest_s = _SOONEST_S
        while self.is_wanted():
            wishes = self._wishes()
            try:
                if self.visit():
                    rest_s = _SOONEST_S
                    continue
            except Unreachable as error:
                self.backend.sites.note_trouble(self._name, error.cause)
                with self._queue.exclusive(), self._store.transaction():
                    self._note_trouble(error.cause)
            except Exception:  # the next visit starts from what is stored
                self._store.home.log(f"Could not visit {self._name}.\n{traceback.format_exc()}")
            if not self.is_wanted():
                return
            changed = self._rest(rest_s, wishes)
            rest_s = _SOONEST_S if changed else min(rest_s * _BACKING_OFF, _LATEST_S)


def main(state: str, config: str, name: str, held_lock: str) -> None:
    home = Home(Path(state), Path(config))
    lock: int | None = int(held_lock)
    os.set_inheritable(int(held_lock), False)
    try:
        courier = Courier(Queue(Store(home)), name)
        while lock is not None:
            courier.serve()
            os.close(lock)  # a job submitted just now saw our lock, so look once more
            lock = locks.try_lock(courier.backend.courier_lock) if courier.is_wanted() else None
    except (EcoschedError, OSError) as error:
        home.log(str(error))
