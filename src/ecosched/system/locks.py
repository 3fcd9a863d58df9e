"""Kernel locks. They end with their holder, so they tell who is alive where a pid cannot."""

import fcntl
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

_POLL_S = 0.005
_PATIENCE_S = 2.0


def _open(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def try_lock(path: Path) -> int | None:
    """A descriptor that holds the lock until it is closed, or None if the lock is taken."""
    descriptor = _open(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_locked(path: Path) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-Z takes effect after the block, so that a suspended command holds nobody up."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def holding(path: Path, say: Callable[[str], None] = lambda text: None) -> Iterator[None]:
    """Wait for the lock and hold it for the block. A long wait is explained through `say`."""
    look_at, named, woken = time.monotonic() + _PATIENCE_S, set[int](), list["psutil.Process"]()
    while True:
        with uninterrupted():
            if (descriptor := try_lock(path)) is not None:
                try:
                    for process in woken:
                        with suppress(OSError):
                            os.kill(process.pid, signal.SIGSTOP)
                    yield
                finally:
                    os.close(descriptor)
                return
        time.sleep(_POLL_S)
        if time.monotonic() > look_at:
            woken += _prod_holders(path, named, say)
            look_at = time.monotonic() + _PATIENCE_S


def _prod_holders(
    path: Path, named: set[int], say: Callable[[str], None]
) -> "list[psutil.Process]":
    """Name each once, and let a stopped one run until it lets go. Returns those."""
    import psutil

    woken, wanted = [], os.path.realpath(path)
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid == os.getpid() or all(f.path != wanted for f in process.open_files()):
                continue
            if process.pid not in named:
                named.add(process.pid)
                command = " ".join(process.cmdline())[:200]
                say(f"Waiting for process {process.pid} ({command}), which holds {path}.")
            if process.status() == psutil.STATUS_STOPPED:
                process.resume()
                woken.append(process)
    if not named:
        named.add(0)
        say(f"Waiting for a process, perhaps on another host, that holds {path}.")
    return woken
