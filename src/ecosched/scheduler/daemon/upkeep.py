"""The detached process that refreshes forecasts and settles reports, so that no tick waits.

- At most one runs, by its lock. It leaves when no job needs it; `report` settles the rest.
- It serves each job with its submitter's environment, read from the job's launch file and then
  held in memory only. After a restart, a finished job gets the config's keys.
- An offline process never starts it, and it never serves a job that was submitted offline.
"""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ecosched import config
from ecosched.data.services import SERVICES, live
from ecosched.data.services.access import Access, forbids_network
from ecosched.errors import EcoschedError, InputError
from ecosched.formats.units import HOUR_S, MINUTE_S
from ecosched.scheduler.accounting import settling
from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.jobs import moves
from ecosched.scheduler.jobs.job import Job, Kind, State
from ecosched.system import atomic, locks, workers
from ecosched.system.home import Home
from ecosched.tracker.launch import Launch

_POLL_S = 0.5
_ROUND_EVERY_S = 5 * MINUTE_S
_LEAST_PAUSE_S = 1.0
_MOST_OF_A_CPU = 0.05  # however often a long queue changes
_AFTER_CRASH_S = 60.0
_FOLLOWS_A_RUN_FOR_S = 13 * HOUR_S  # past the slowest service's revisions
_VISIT_S = 20.0
_log = logging.getLogger("ecosched.grid")


def _is_served(job: Job) -> bool:
    return job.source.service in SERVICES and not job.source.offline and job.kind != Kind.ESTIMATE


def _served(jobs: Sequence[Job]) -> list[Job]:
    """One that may yet move needs the forecasts of all its sites."""
    return list(filter(_is_served, moves.with_alternatives(jobs)))


def _marks(home: Home) -> list[Path]:
    return list(home.unsettled.glob("[!.]*"))


def nudge(queue: Queue, jobs: Sequence[Job]) -> None:
    """Start the refresher if it is needed and not running. Never waits, and never fails."""
    home = queue.home
    with suppress(OSError):
        if forbids_network(os.environ) or not (_served(jobs) or _marks(home)):
            return
        atomic.make_private_dir(home.grid)
        if (lock := locks.try_lock(home.upkeep_lock)) is None:
            return
        wanted = home.upkeep_wanted
        if wanted.exists() and abs(time.time() - wanted.stat().st_mtime) < _AFTER_CRASH_S:
            return os.close(lock)
        wanted.touch(mode=0o600)
        arguments = [str(home.state), str(home.config)]
        workers.spawn("scheduler.grid_upkeep", arguments, log=home.daemon_log, lock=lock)


class Upkeep:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._environments: dict[str, Mapping[str, str]] = {}
        self._config = config.Config(offline=True)  # until the file has been read

    def _access(self, job: Job) -> Access:
        return Access(self._config, self._environments.get(job.key, os.environ))

    def _remember_environments(self, jobs: Sequence[Job]) -> None:
        known, self._environments = self._environments, {}
        shared = {frozenset(each.items()): each for each in known.values()}
        for job in jobs:
            if job.key in known:
                self._environments[job.key] = known[job.key]
            elif launch := Launch.load(self._queue.folder(job).launch_file):
                wanted = _for_services(launch.environment)
                self._environments[job.key] = shared.setdefault(frozenset(wanted.items()), wanted)

    def _finished(self, now: float) -> list[Job]:
        """Those that await settling. The marks of all others are removed."""
        jobs = []
        for mark in _marks(self._queue.home):
            try:
                job = self._queue.store.get(int(atomic.read_json(mark)))
            except (InputError, TypeError):
                job = None
            if job and job.key == mark.name and job.state != State.DONE:
                continue  # the mark comes just before the row changes
            recent = job and now - (job.finished_at or 0) < _FOLLOWS_A_RUN_FOR_S
            if job and recent and job.key == mark.name and settling.awaits_settling(job):
                jobs.append(job)
            else:
                mark.unlink(missing_ok=True)
        return jobs

    def _refresh(self, jobs: Sequence[Job], now: float) -> None:
        feeds = {}
        for job in jobs:
            source, access = job.source, self._access(job)
            key = (source.service, source.area, source.service_url, id(access.environment))
            if key not in feeds:
                feeds[key] = settling.feed_of(self._queue, source, access)
                feeds[key].refresh(now, _VISIT_S)
            feed = feeds[key]
            # Never during a run. Settling prices its pilot again.
            unpriced = job.state == State.WAITING and not job.earlier_runs
            unpriced = unpriced and not (job.siting and len(job.siting.options) > 1)
            if source.kind != "live" and unpriced and live.is_usable(feed, now):
                with suppress(EcoschedError), self._queue.exclusive():
                    why = f"{feed.service.title} answers again; its figures replace the averages."
                    self._queue.store.change(job, why, source=settling.moved_to(feed, job, now))

    def round(self, now: float) -> bool:
        """Do what is due. Returns whether any job still needs this process."""
        with suppress(InputError):  # a slip in the config file leaves the last good one
            self._config = config.load(self._queue.home.config)
        unfinished = _served(self._queue.store.live())
        finished = self._finished(now)
        self._remember_environments([*unfinished, *finished])
        self._refresh(unfinished, now)
        budget = live.Patience(3 * _VISIT_S, _VISIT_S)
        finished = settling.settle(self._queue, finished, self._access, now, budget)
        return bool(unfinished) or any(map(settling.awaits_settling, finished))

    def serve(self) -> None:
        home, store = self._queue.home, self._queue.store
        while not self._queue.foreign_owner():
            seen, began, cpu_s = store.change_counter(), time.time(), time.process_time()
            if not self.round(began) and store.change_counter() == seen:
                self._finished(time.time())
                return
            pause_s = max(_LEAST_PAUSE_S, (time.process_time() - cpu_s) / _MOST_OF_A_CPU)
            while began <= (now := time.time()) < began + _ROUND_EVERY_S:
                if not (home.upkeep_wanted.exists() and home.database.exists()):
                    return
                if now > began + pause_s and store.change_counter() != seen:
                    break
                time.sleep(_POLL_S)


def _for_services(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(("ECOSCHED_", "WATTTIME_"))
        or name.upper().endswith(("_PROXY", "_CA_BUNDLE"))
    }


def main(state: str, config_file: str, lock: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    home = Home(Path(state), Path(config_file))
    try:
        if home.database.exists():
            Upkeep(Queue(home)).serve()
    except (EcoschedError, OSError) as error:
        _log.error("%s", error)
    else:
        home.upkeep_wanted.unlink(missing_ok=True)
