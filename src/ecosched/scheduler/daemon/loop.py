"""The loop that ticks the queue on time, for as long as there is unfinished work."""

import logging
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ecosched.errors import EcoschedError
from ecosched.scheduler.daemon import background, upkeep
from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.jobs.job import Job
from ecosched.scheduler.sites import couriers
from ecosched.system import atomic, locks, workers
from ecosched.system.atomic import stamp_of
from ecosched.system.home import Home

_POLL_S = 0.2
_IDLE_POLL_S = 0.5  # with nothing running, waking up is much of what we cost
_TICK_AT_LEAST_EVERY_S = 60.0
_OTHER_HOST_POLL_S = 60.0
_AFTER_ERROR_S = 5.0
_INSTALLING_S = 3.0
_PACKAGE_FILE = Path(__file__)
_log = logging.getLogger("ecosched.daemon")


class Daemon:
    def __init__(self, home: Home, lock: int, resident: bool) -> None:
        self._queue = Queue(home, in_service=resident)
        self._resident = resident
        self._installed = stamp_of(_PACKAGE_FILE)
        self._home = home
        self._lock = lock
        self._stopping = False

    def stop(self, *_: object) -> None:
        self._stopping = True

    def serve(self) -> None:
        while not self._stopping and self._home.database.exists():
            try:
                seen, began = self._changes(), time.time()
                if stamp_of(_PACKAGE_FILE) not in (self._installed, None):
                    self._become_the_upgrade()
                jobs = self._queue.tick()
                upkeep.nudge(self._queue, jobs)
                couriers.nudge(self._home, jobs)
                if jobs or self._resident:
                    self._rest(jobs, seen, began)
                elif not self._work_arrived_while_leaving():
                    return
            except (EcoschedError, OSError) as error:
                _log.error("%s", error)
                time.sleep(_AFTER_ERROR_S)
                if self._queue.foreign_owner():
                    sys.exit(self._resident)  # a service is started again, and bides its time

    def _become_the_upgrade(self) -> None:
        """New code may migrate the store under us. The lock passes on without a gap."""
        time.sleep(_INSTALLING_S)
        if self._resident:
            sys.exit("ecosched was upgraded; the service starts the new daemon.")
        os.set_inheritable(self._lock, True)
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:-1], str(self._lock)])

    def _changes(self) -> object:
        """Differs once the queue, the settings, a forecast or our own code has been written."""
        stamps = (stamp_of(path) for path in (self._home.config, self._home.grid, _PACKAGE_FILE))
        return self._queue.store.change_counter(), *stamps

    def _work_arrived_while_leaving(self) -> bool:
        """A job submitted just now saw our lock and started no daemon, so look once more."""
        os.close(self._lock)
        lock = background.take_lock(self._home) if self._queue.store.live() else None
        if lock is None:
            return False
        self._lock = lock
        background.announce(self._home, os.getpid())
        return True

    def _rest(self, jobs: list[Job], seen: object, began: float) -> None:
        """Until something is due. By wall time, since the monotonic clock stops in suspend."""
        moments = (moment for job in jobs for moment in _moments(job) if moment > began)
        wake_at = min(began + _TICK_AT_LEAST_EVERY_S, min(moments, default=math.inf))
        active = [job for job in jobs if job.slot]
        poll_s = _POLL_S if active else _IDLE_POLL_S
        while not self._stopping and began <= (now := time.time()) < wake_at:
            time.sleep(min(poll_s, wake_at - now))
            workers.reap()
            if not self._home.database.exists() or self._changes() != seen:
                return
            if any(map(self._queue.needs_tick, active)):
                return


def _moments(job: Job) -> Iterator[float]:
    """When the job is to start, rest, resume or have ended."""
    yield job.next_tick or job.planned_start or 0
    for span in job.plan.reserved if job.plan else ():
        yield from span


def run(home: Home, lock: int, resident: bool = False) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    os.set_inheritable(lock, False)
    daemon = Daemon(home, lock, resident)
    signal.signal(signal.SIGTERM, daemon.stop)
    daemon.serve()


def main(state: str, config: str, lock: str) -> None:
    run(Home(Path(state), Path(config)), int(lock))


def reside(state: str, config: str) -> None:
    """As a service: it takes over from any other daemon, and stays while idle."""
    home = Home(Path(state), Path(config))
    atomic.make_private_dir(home.state)
    while (lock := background.take_lock(home)) is None:
        if background.find(home):
            background.stop(home)
        else:  # login nodes share a home, and each starts this service
            time.sleep(_OTHER_HOST_POLL_S)
    background.announce(home, os.getpid())
    with open(home.daemon_log, "ab", opener=atomic.private_opener) as log:
        os.dup2(log.fileno(), 2)
    with locks.holding(home.service_lock):
        run(home, lock, resident=True)
