"""Starting our own background processes."""

import os
import subprocess
import sys
from pathlib import Path

from ecosched.atomic import private_opener

_children: list[subprocess.Popen[bytes]] = []


def own_environment() -> dict[str, str]:
    """For a Python process of ours, which must import what this one does."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name == "PYTHONHOME" or not name.startswith("PYTHON")  # those are the job's settings
    }
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(p) for p in sys.path if p)
    return environment


def spawn(module: str, arguments: list[str], *, log: Path, lock: int, stdin: bool = False) -> int:
    """Run a module in its own session and hand it `lock`, whose number is its last argument.

    Handing the lock over leaves no moment in which the child is starting but looks dead.
    """
    reap()
    try:
        with open(log, "ab", opener=private_opener) as output:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments, str(lock)],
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
    _children.append(child)
    return child.pid


def reap() -> None:
    _children[:] = [child for child in _children if child.poll() is None]
