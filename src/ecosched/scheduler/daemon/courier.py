"""The detached process that does all the talking to one site.

A visit is one call to the site's agent, however many jobs it has. No lock is held meanwhile.
"""

import logging
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ecosched.errors import EcoschedError, InputError
from ecosched.scheduler.backends import remote, transfer, transport
from ecosched.scheduler.backends.sites import Site, Sites
from ecosched.scheduler.backends.transport import Message, Unreachable
from ecosched.scheduler.daemon import background
from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.jobs import dependencies
from ecosched.scheduler.jobs.job import Job, State
from ecosched.scheduler.jobs.moves import siting_of
from ecosched.scheduler.sites import couriers, mirroring
from ecosched.scheduler.sites.ledger import Ledger, Parcel
from ecosched.system import locks
from ecosched.system.home import Home

_POLL_S = 0.2
_SOONEST_S, _WATCHED_S, _LATEST_S = 1.0, 3.0, 60.0  # between visits
_BACKING_OFF = 1.5
_INTEREST_HOLDS_S = 10.0
_MOST_PARCELS = 50  # in one visit
_log = logging.getLogger("ecosched.sites")


def _wish(job: Job) -> tuple[str, float | None]:
    siting = siting_of(job)
    if job.cancel_requested:
        return "stop", None
    if siting.moving_to:
        return "withdraw", None
    return "run", job.queued_at if job.state == State.PILOTING else job.planned_start


class Courier:
    def __init__(self, queue: Queue, name: str) -> None:
        self._queue, self._name = queue, name
        self._sites, self._ledger = Sites(queue.home), Ledger(queue, name)
        self._roots: dict[str, str] = {}  # the site's folder in full
        self._to_forget: list[str] = []

    def _jobs(self) -> tuple[list[Job], list[Job]]:
        """Those that the site holds, and those that it is to be given."""
        everyone = self._queue.store.live()
        awaited = dependencies.awaited(everyone)
        jobs = [job for job in everyone if job.site == self._name and couriers.is_served(job)]
        ready = (job for job in jobs if _wish(job)[1] is not None and job.key not in awaited)
        return (
            [job for job in jobs if siting_of(job).handover],
            [job for job in ready if not siting_of(job).handover],
        )

    def _root(self, site: Site) -> str:
        if site.folder not in self._roots:
            self._roots[site.folder] = transport.describe(site)["root"]
        return self._roots[site.folder]

    def _pack(self, site: Site, jobs: Sequence[Job], request: Message) -> list[Parcel]:
        """Send the jobs' files, and add their orders to the request."""
        home, parcels = self._queue.home, []
        for directory in dict.fromkeys(job.request.directory for job in jobs):
            group = [job for job in jobs if job.request.directory == directory]
            files_as_of, sent_bytes, failure = time.time(), 0, None
            try:
                if not site.shared:
                    project = remote.project_name(home, site, directory)
                    names = transfer.files_to_send(directory, str(home.state))
                    target = f"{self._root(site)}/projects/{project}"
                    sent_bytes = transfer.send(site, directory, names, target)
                    request["projects"][project] = names
            except (InputError, transfer.Incomplete) as error:
                failure = error.cause
            for job in group:
                parcel = Parcel(job, secrets.token_hex(8), files_as_of, sent_bytes // len(group))
                try:
                    if not failure:
                        request["orders"][parcel.name] = remote.order_for(home, job, site)
                except InputError as error:
                    parcel = parcel._replace(failure=error.cause)
                parcels.append(parcel._replace(failure=failure or parcel.failure))
        return parcels

    def visit(self) -> bool:
        """Returns whether there is more to do at once."""
        held, due = self._jobs()
        if not (held or due or self._to_forget):
            return False
        try:
            site = self._sites.get(self._name)
        except InputError as error:
            raise Unreachable(error.cause) from None
        request: Message = {"do": "visit", "projects": {}, "orders": {}, "runs": {}}
        try:
            parcels, unsent = self._pack(site, due[:_MOST_PARCELS], request), None
        except Unreachable as error:  # perhaps only for rsync; the other jobs still want news
            if not held:
                raise
            parcels, unsent, request["orders"] = [], error.cause, {}
        held, _ = self._jobs()  # sending may have taken long
        by_name = {handover.name: job for job in held if (handover := siting_of(job).handover)}
        for name, job in by_name.items():
            want, start_at = _wish(job)
            have = mirroring.sizes(self._queue, job)
            request["runs"][name] = {"want": want, "start_at": start_at, "have": have}
        request["forget"] = self._to_forget
        reply = transport.ask(site, request, transport.VISIT_TIMEOUT_S)
        self._roots[site.folder] = reply["root"]
        self._to_forget = self._to_forget if reply["trouble"] else []
        for name, job in by_name.items():
            mirroring.bring_home(self._queue, job, site, reply["root"], reply["news"][name])
        reply["trouble"] = reply["trouble"] or unsent
        self._sites.note_health(self._name, reply["trouble"])
        parcels = [p._replace(failure=p.failure or reply["stored"][p.name]) for p in parcels]
        self._to_forget += self._ledger.record(parcels, by_name, reply)
        return bool(parcels or reply["more"])

    def _wishes(self) -> set[object]:
        held, due = self._jobs()
        return {(job.key, job.state, *_wish(job)) for job in (*held, *due)}

    def _interest_age_s(self) -> float:
        with suppress(OSError):
            touched_at = couriers.interest_of(self._queue.home, self._name).stat().st_mtime
            return abs(time.time() - touched_at)
        return float("inf")

    def is_wanted(self) -> bool:
        queue = self._queue
        if not queue.home.database.exists() or queue.foreign_owner():
            return False
        if self._to_forget and not self._sites.is_down(self._name):
            return True
        served = any(j.site == self._name and couriers.is_served(j) for j in queue.store.live())
        attended = self._interest_age_s() < _INTEREST_HOLDS_S
        return served and (attended or background.is_running(queue.home))

    def _rest(self, rest_s: float, wishes: set[object]) -> bool:
        """Returns whether something has changed or come due. By wall time, as in the daemon."""
        store, began, seen = self._queue.store, time.time(), b""
        starts = [job.planned_start or 0 for job in self._jobs()[0]]
        next_start = min((at + 1 for at in starts if at + 1 > began), default=float("inf"))
        while 0 <= (rested_s := time.time() - began) < rest_s:
            time.sleep(_POLL_S)
            if time.time() >= next_start:
                return True
            if (counter := store.change_counter()) != seen and rested_s >= _SOONEST_S / 2:
                seen = counter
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
                self._sites.note_health(self._name, error.cause)
                self._ledger.record_silence(error.cause)
            except Exception:  # the next visit starts from what is stored
                _log.exception("Could not visit %s", self._name)
            if not self.is_wanted():
                return
            changed = self._rest(rest_s, wishes)
            rest_s = _SOONEST_S if changed else min(rest_s * _BACKING_OFF, _LATEST_S)


def main(state: str, config: str, name: str, held_lock: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    home, lock = Home(Path(state), Path(config)), int(held_lock)
    os.set_inheritable(lock, False)
    if not home.database.exists():
        return
    try:
        courier = Courier(Queue(home), name)
        while True:
            courier.serve()
            os.close(lock)  # a job submitted just now saw our lock, so look once more
            again = locks.try_lock(couriers.lock_of(home, name)) if courier.is_wanted() else None
            if again is None:
                return
            lock = again
    except (EcoschedError, OSError) as error:
        _log.error("%s", error)
