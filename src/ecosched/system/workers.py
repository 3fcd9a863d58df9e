"""Starting our own background processes."""

import os
import resource
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ecosched.system.atomic import private_opener

if TYPE_CHECKING:
    import socket

_children: set[subprocess.Popen[bytes]] = set()
_warm: dict[tuple[str, bool], tuple["socket.socket", int]] = {}


def command(name: str) -> list[str]:
    """For one of the names in `ecosched.worker`."""
    return [sys.executable, "-P", "-m", "ecosched.worker", name]


def own_environment() -> dict[str, str]:
    """For a Python process of ours, which must import what this one does."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name == "PYTHONHOME" or not name.startswith("PYTHON")  # those are the job's settings
    }
    # In a user's program, their own queue.py or click.py must not shadow ours.
    installed = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    ours, paths = str(Path(__file__).parents[2]), (os.path.abspath(path) for path in sys.path)
    ranked = sorted(paths, key=lambda path: not (path == ours or path.startswith(installed)))
    return environment | {"PYTHONPATH": os.pathsep.join(ranked)}


def inheritable_descriptors() -> list[int]:
    """Beyond the standard three, those that a command started from here would get."""
    found = []
    with suppress(OSError):
        for number in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):  # the listing's own is closed by now
                found += [number] * (number > 2 and os.get_inheritable(number))
    return found


def _lift_limits(pid: int) -> None:
    """Those of our caller's shell are meant for its job, and would end a long-lived worker."""
    for kind in (resource.RLIMIT_CPU, resource.RLIMIT_AS, resource.RLIMIT_FSIZE):
        with suppress(OSError):
            if sys.platform == "linux":
                resource.prlimit(pid, kind, (resource.getrlimit(kind)[1],) * 2)


def _start(name: str, arguments: list[str], passed: int, stdin: bool, output: int) -> int:
    reap()
    child = subprocess.Popen(
        [*command(name), *arguments, str(passed)],
        stdin=None if stdin else subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        cwd="/",
        env=own_environment(),
        pass_fds=[passed, *(inheritable_descriptors() if stdin else ())],
        start_new_session=True,
    )
    _children.add(child)
    _lift_limits(child.pid)
    return child.pid


def warm_up(name: str, stdin: bool = False) -> None:
    """Start a worker that loads while we do other things, and waits for the next `spawn`."""
    import socket

    if (name, stdin) not in _warm:
        ours, theirs = socket.socketpair()
        with theirs:
            pid = _start(name, ["--warm"], theirs.fileno(), stdin, subprocess.DEVNULL)
        _warm[name, stdin] = ours, pid


def dismiss_warm() -> None:
    while _warm:
        _warm.popitem()[1][0].close()


def await_arguments(line: int) -> list[str]:
    """In a warm worker. It leaves if it was not needed after all."""
    import socket

    with socket.socket(fileno=line) as connection:
        arguments, descriptors, _, _ = socket.recv_fds(connection, 1 << 16, 2)
    if not descriptors:
        sys.exit()
    lock, output = descriptors
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    return [*os.fsdecode(arguments).split("\0"), str(lock)]


def spawn(name: str, arguments: list[str], *, log: Path, lock: int, stdin: bool = False) -> int:
    """Run a worker in its own session and hand it `lock`, whose number is its last argument.

    Handing the lock over leaves no moment in which the child is starting but looks dead. With
    `stdin` it gets our standard input, and whatever other descriptors we inherited.
    """
    try:
        with open(log, "ab", opener=private_opener) as output:
            if (name, stdin) in _warm:
                import socket

                line, pid = _warm.pop((name, stdin))
                with line, suppress(OSError):  # it has died
                    words = os.fsencode("\0".join(arguments))
                    socket.send_fds(line, [words], [lock, output.fileno()])
                    return pid
            return _start(name, arguments, lock, stdin, output.fileno())
    finally:
        os.close(lock)


def reap() -> None:
    _children.difference_update([child for child in _children.copy() if child.poll() is not None])
