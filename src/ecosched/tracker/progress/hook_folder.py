"""The supervisor's end of the hook: putting it into a job, and reading what it reports."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ecosched.system import atomic

SITE = Path(__file__).parents[1] / "hook" / "site"  # running jobs have it in their PYTHONPATH
VARIABLE = "ECOSCHED_HOOK"
_SILENT_S = 120.0


class Stepper(NamedTuple):
    """A process that has answered a request to hold."""

    steps: int
    held: bool
    ranks_here: int  # in its process group and on this host; zero if it is in none


def without_hook(environment: dict[str, str]) -> dict[str, str]:
    """A job submitted from inside another must not report to that one."""
    if VARIABLE not in environment:
        return environment
    kept = {name: value for name, value in environment.items() if name != VARIABLE}
    own_path = kept.pop("PYTHONPATH", "").split(os.pathsep)
    own_path = [entry for entry in own_path if not entry.endswith("tracker/hook/site")]
    return kept | ({"PYTHONPATH": os.pathsep.join(own_path)} if any(own_path) else {})


def report_epochs(done: int, total: int) -> None:
    """From a tracked block, to the job that it runs in, if there is one."""
    if folder := os.environ.get(VARIABLE):
        path = Path(folder, f"{os.getpid()}.looks")
        with suppress(OSError), open(path, "a", opener=atomic.private_opener) as file:
            file.write(json.dumps({"time": time.time(), "epochs": [done, total]}) + "\n")


class HookFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets: dict[int, int] = {}

    def install(self, environment: dict[str, str]) -> dict[str, str]:
        """The environment in which Python processes load the hook."""
        atomic.make_private_dir(self.path)
        (self.path / "hold").touch(0o600)
        self.hold_at(0)
        search_path = os.pathsep.join(filter(None, [str(SITE), environment.get("PYTHONPATH")]))
        return environment | {VARIABLE: str(self.path), "PYTHONPATH": search_path}

    def pids(self, kind: str = ".marks") -> list[int]:
        """The processes that have loaded a training library, or else have a file of this kind."""
        try:
            return [int(name[:-6]) for name in os.listdir(self.path) if name.endswith(kind)]
        except (OSError, ValueError):
            return []

    def new_records(self, living: set[int]) -> Iterator[tuple[int, dict[str, Any]]]:
        for pid in self.pids(".looks"):
            path, offset = self.path / f"{pid}.looks", self._offsets.get(pid, 0)
            with suppress(OSError):
                status = path.stat()
                if status.st_size > offset:
                    with open(path, "rb") as file:
                        file.seek(offset)
                        whole, end, _ = file.read().rpartition(b"\n")
                    self._offsets[pid] = offset + len(whole + end)
                    for line in whole.splitlines():
                        with suppress(ValueError):
                            yield pid, json.loads(line)
                elif pid not in living and time.time() - status.st_mtime > _SILENT_S:
                    path.unlink()  # workers would leave thousands
                    self._offsets.pop(pid, None)
        for pid in set(self.pids()) - living:
            with suppress(OSError):
                path = self.path / f"{pid}.marks"
                if not path.stat().st_size and not os.path.exists(f"/proc/{pid}"):
                    path.unlink()

    def hold_at(self, steps: int) -> None:
        """Zero lets every process go on."""
        with suppress(FileNotFoundError), open(self.path / "hold", "r+b", buffering=0) as file:
            file.write(b"%20d" % steps)  # in place, since the hook keeps the file open

    def steppers(self, living: set[int]) -> dict[int, Stepper]:
        answers = {pid: atomic.read_json(self.path / f"{pid}.steps") for pid in living}
        return {pid: Stepper(**answer) for pid, answer in answers.items() if answer}

    def has_stepped(self, pid: int) -> bool:
        with suppress(OSError), open(self.path / f"{pid}.marks", "rb") as file:
            return b'"steps"' in file.read()
        return False
