"""Starting our own background processes."""

import os
import subprocess
import sys
from pathlib import Path

from ecosched.system.atomic import private_opener

_children: set[subprocess.Popen[bytes]] = set()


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


def spawn(name: str, arguments: list[str], *, log: Path, lock: int, stdin: bool = False) -> int:
    """Run a worker in its own session and hand it `lock`, whose number is its last argument.

    Handing the lock over leaves no moment in which the child is starting but looks dead.
    """
    reap()
    try:
        with open(log, "ab", opener=private_opener) as output:
            child = subprocess.Popen(
                [*command(name), *arguments, str(lock)],
                stdin=None if stdin else subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                env=own_environment(),
                pass_fds=[lock],
                start_new_session=True,
            )
    finally:
        os.close(lock)
    _children.add(child)
    return child.pid


def reap() -> None:
    _children.difference_update([child for child in _children.copy() if child.poll() is not None])
