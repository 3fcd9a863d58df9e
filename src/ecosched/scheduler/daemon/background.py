"""Starting, finding and stopping the daemon. Its lock, not its pid, says whether it runs."""

import time
from contextlib import suppress
from dataclasses import asdict

import psutil

from ecosched.errors import EcoschedError
from ecosched.system import atomic, locks, workers
from ecosched.system.home import Home
from ecosched.tracker.processes import Identity

_PATIENCE_S = 30.0


def is_running(home: Home) -> bool:
    return locks.is_locked(home.daemon_lock)


def take_lock(home: Home) -> int | None:
    """The daemon's lock, unless a daemon has it. Someone merely looking holds it for an instant."""
    while not is_running(home):
        if (lock := locks.try_lock(home.daemon_lock)) is not None:
            return lock
    return None


def announce(home: Home, pid: int) -> None:
    with suppress(OSError, psutil.Error):
        atomic.write_json(home.daemon_identity, asdict(Identity.of(pid)), durable=False)


def ensure_running(home: Home) -> None:
    if (lock := take_lock(home)) is not None:
        arguments = [str(home.state), str(home.config)]
        pid = workers.spawn("scheduler.daemon", arguments, log=home.daemon_log, lock=lock)
        announce(home, pid)


def find(home: Home) -> psutil.Process | None:
    for _ in range(40):  # a new daemon has its lock a moment before its pid is on file
        if not is_running(home):
            break
        stored = atomic.read_json(home.daemon_identity)
        if stored and (process := Identity(**stored).find()):
            return process
        time.sleep(0.05)
    return None


def stop(home: Home) -> None:
    process = find(home)
    if not process:
        if is_running(home):
            raise EcoschedError("The daemon runs on another host.", "Stop it there.")
        return
    identity, give_up_at = Identity.of(process.pid), time.monotonic() + _PATIENCE_S
    with suppress(psutil.NoSuchProcess):
        process.terminate()
    while identity.find():
        if time.monotonic() > give_up_at:
            raise EcoschedError(
                f"The daemon (pid {process.pid}) did not stop.", f"See {home.daemon_log}"
            )
        time.sleep(0.02)
