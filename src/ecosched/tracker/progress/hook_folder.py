"""The supervisor's end of the hook: putting it into a job, and the files that they share."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ecosched.system import atomic

SITE = Path(__file__).parents[1] / "hook" / "site"  # running jobs have it in their PYTHONPATH
VARIABLE = "ECOSCHED_HOOK"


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

    def pids(self) -> list[int]:
        """The processes that have loaded a training library, living or not."""
        try:
            return [int(name[:-6]) for name in os.listdir(self.path) if name.endswith(".marks")]
        except (OSError, ValueError):
            return []

    def new_records(self, living: set[int]) -> Iterator[tuple[int, dict[str, Any]]]:
        for pid in self.pids():
            path, offset = self.path / f"{pid}.marks", self._offsets.get(pid, 0)
            with suppress(OSError):
                size_bytes = path.stat().st_size
                if size_bytes > offset:
                    with open(path, "rb") as file:
                        file.seek(offset)
                        whole, end, _ = file.read().rpartition(b"\n")
                    self._offsets[pid] = offset + len(whole + end)
                    for line in whole.splitlines():
                        with suppress(ValueError):
                            yield pid, json.loads(line)
                elif not size_bytes and pid not in living and not os.path.exists(f"/proc/{pid}"):
                    path.unlink()  # spawned DataLoader workers would leave thousands

    def hold_at(self, steps: int) -> None:
        """Zero lets every process go on."""
        with suppress(FileNotFoundError), open(self.path / "hold", "r+b", buffering=0) as file:
            file.write(b"%20d" % steps)  # in place, since the hook keeps the file open

    def steppers(self, living: set[int]) -> dict[int, Stepper]:
        answers = {pid: atomic.read_json(self.path / f"{pid}.steps") for pid in living}
        return {pid: Stepper(**answer) for pid, answer in answers.items() if answer}

    def has_stepped(self, pid: int) -> bool:
        with suppress(OSError), open(self.path / f"{pid}.marks", "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 16384))
            return b'"steps"' in file.read()
        return False
