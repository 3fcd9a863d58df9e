"""A job's processes as one nest: shell scripts, the Python that they start, and its workers."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ecosched.tracker import readings
from ecosched.tracker.hook.levels import INPUT, UNEVEN_RATIO, Level, Look, share_done
from ecosched.tracker.progress import nest, shell
from ecosched.tracker.progress.hook_folder import VARIABLE

_RUNS_MANY = ("xargs", "parallel", "make", "find", "just", "snakemake", "nextflow", "dvc")
_UNREAD = (*_RUNS_MANY, "perl", "ruby", "node", "julia", "R", "java")
_SILENT_RANK_S = 60.0
_EXEC_READINGS = 3  # a new process may not have become its program yet
_SCRIPT_BYTES = 200_000


class Process(NamedTuple):
    parent: int
    argv: list[str]

    @property
    def name(self) -> str:
        return os.path.basename(self.argv[0]) if self.argv else ""


def _read(pid: int) -> Process | None:
    reading = readings.read_process(pid, None)
    with suppress(Exception):
        if reading and not readings.HAS_PROC:
            return Process(reading.parent, _with_psutil(pid).cmdline())
        if reading:
            argv = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")[:-1]
            return Process(reading.parent, argv)
    return None


def _with_psutil(pid: int) -> Any:
    import psutil

    return psutil.Process(pid)


def _script_of(pid: int, argv: list[str]) -> shell.Script:
    """One that cannot be read has no commands, so nothing in it can be placed."""
    words = re.sub(r"\0[-+]\w*o\0\w+", "", "\0".join(argv)).split("\0")[1:]
    options = [word for word in words if word.startswith("-")]
    operands = [word for n, word in enumerate(words) if words[: n + 1] != options[: n + 1]]
    first, *rest = operands or [""]
    if any(re.fullmatch(r"-\w*c\w*", word) for word in words[: -len(rest) - 1]):
        name, text, rest = "the command", first, rest[1:]
    else:
        name, text = os.path.basename(first) or "a shell", ""
        with suppress(Exception):
            folder = f"/proc/{pid}/cwd" if readings.HAS_PROC else _with_psutil(pid).cwd()
            # Bash keeps its script open, which holds although it has changed directory since.
            paths = (f"/proc/{pid}/fd/255", f"/proc/{pid}/fd/10", os.path.join(folder, first))
            with open(next(filter(os.path.isfile, paths)), errors="replace") as file:
                text = file.read(_SCRIPT_BYTES)
    given = {str(number): word for number, word in enumerate(rest, 1)}
    return shell.Script(name, text, readings.environment(pid) | given)


def look_from(record: dict[str, Any]) -> Look:
    return Look(**{**record, "levels": [Level(**level) for level in record["levels"]]})


class Family:
    def __init__(self) -> None:
        self._processes: dict[int, Process] = {}
        self._living: set[int] = set()
        self._readings_due = 0
        self._scripts: dict[int, shell.Script] = {}
        self._looks: dict[int, tuple[float, list[Look]]] = {}
        self._followed: int | None = None
        self._shells: dict[int | None, list[tuple[Look, str]]] = {}
        self.stage: int | None = None  # the program that the shell scripts are waiting for

    @property
    def argv(self) -> list[str]:
        process = self._processes.get(self.stage or 0)
        return process.argv if process else []

    def knows(self, pid: int) -> bool:
        return pid in self._processes

    def refresh(self, living: set[int], elapsed_s: float) -> None:
        if living != self._living:
            self._living, self._readings_due = set(living), _EXEC_READINGS
        for pid, (at_s, _) in list(self._looks.items()):
            # A rank that srun started is outside our tree, so only its reports show that it lives.
            if pid not in living and (self.knows(pid) or elapsed_s - at_s > _SILENT_RANK_S):
                del self._looks[pid]
        if self._readings_due:
            self._readings_due -= 1
            self._processes = {pid: found for pid in sorted(living) if (found := _read(pid))}
            self._scripts = {pid: s for pid, s in self._scripts.items() if pid in living}
            self._shells = {}
            was, self.stage = self.stage, self._innermost()
            if was and self.stage != was:  # what srun started has ended with it
                self._looks = {pid: seen for pid, seen in self._looks.items() if self.knows(pid)}

    def _children(self, pid: int) -> list[int]:
        return [child for child, process in self._processes.items() if process.parent == pid]

    def _ancestors(self, pid: int) -> list[int]:
        """The nearest first."""
        parent = self._processes[pid].parent if self.knows(pid) else None
        return [parent, *self._ancestors(parent)] if parent and self.knows(parent) else []

    def _innermost(self) -> int | None:
        pid = next((pid for pid in self._processes if not self._ancestors(pid)), None)
        while pid and self._processes[pid].name in (*shell.SHELLS, *_RUNS_MANY, "timeout", "time"):
            children = self._children(pid)
            heavy = [
                child
                for child in children
                if not shell.LIGHT.fullmatch(self._processes[child].name)
            ]
            if not heavy:
                return self.stage  # between two commands
            pid = heavy[-1] if self.stage not in heavy else self.stage
        return pid

    def _launchers(self, pid: int | None) -> list[tuple[Look, str]]:
        """The scripts between a process and the hooked one above it, the nearest first."""
        if pid in self._shells or pid is None or not self.knows(pid):
            return self._shells.get(pid, [])
        found, child = [], pid
        for parent in self._ancestors(pid):
            process = self._processes[parent]
            grandparent = self._processes.get(process.parent)
            if process.name in shell.SHELLS and grandparent and grandparent.argv == process.argv:
                continue  # a subshell
            if process.name in shell.SHELLS and self._processes[child].argv != process.argv:
                if parent not in self._scripts:
                    self._scripts[parent] = _script_of(parent, process.argv)
                script = self._scripts[parent]
                found.append((script.look(child, self._processes[child].argv), script.stage()))
            elif runner := next(
                (w for w in process.argv[:2] if os.path.basename(w) in _UNREAD), ""
            ):
                found.append((Look(follows=f"perhaps, under {os.path.basename(runner)}"), ""))
            elif parent in self._looks:
                break
            child = parent
        self._shells[pid] = found
        return found

    def _under_launchers(self, pid: int | None, look: Look) -> Look:
        for outer, stage in self._launchers(pid):
            look = nest.within(outer, look, stage)
        return look

    def note(self, pid: int, looks: list[Look], at_s: float) -> None:
        self._looks[pid] = at_s, looks

    @property
    def is_hooked(self) -> bool:
        return bool(self._looks)

    def _below(self, pid: int | None) -> list[int]:
        """The hooked processes whose nearest hooked ancestor this is."""
        hooked = self._looks.keys()
        return [
            other
            for other in sorted(hooked)
            if next((a for a in self._ancestors(other) if a in hooked), None) == pid
        ]

    def _whole(self, pid: int) -> tuple[Look, list[int]]:
        """A process's look with what it waits for, and the processes that have a part in that."""
        own, *threads = self._looks[pid][1]
        parts: list[tuple[Look, list[int]]] = [(thread, []) for thread in threads]
        if own.waiting or not own.levels:
            parts += [self._whole(child) for child in self._below(pid)]
        parts = [part for part in parts if part[0].levels]
        pids = [pid]
        if parts and own.levels and own.levels[-1].gathers:
            besides = (x for look, _ in parts for x in (look.follows, look.levels[0].besides))
            shares = sum(share_done(look.levels) for look, _ in parts)
            lengths = [look.levels[0].length for look, _ in parts if look.levels[0].length]
            if lengths and max(lengths) >= UNEVEN_RATIO * min(lengths):
                *around, last = own.levels
                own = own._replace(levels=[*around, last._replace(uneven=last.uneven or INPUT)])
            pooled = Look([Level(nest.WORKERS, turns=shares, length=1)], follows=max(besides))
            own, pids = nest.within(own, pooled), [pid, *parts[0][1]]
        elif parts:
            look, below = max(parts, key=lambda part: bool(part[0].levels[0].length))
            if look.is_worker:
                look = look._replace(follows="the other tasks of a pool")
            own, pids = nest.within(own, look), [pid, *below]
        return self._under_launchers(pid if self.knows(pid) else self.stage, own), pids

    def look(self) -> tuple[Look, list[int]]:
        """Of the whole job. Of several programs side by side, such as ranks, one is followed."""
        wholes = {pid: self._whole(pid) for pid in self._below(None)}

        def rank(pid: int) -> tuple[bool, bool, bool]:
            counted = any(level.length for level in self._looks[pid][1][0].levels)
            return counted or len(wholes[pid][1]) > 1, pid == self._followed, pid == self.stage

        self._followed = max(wholes, key=rank, default=None)
        if self._followed is None:
            return self._under_launchers(self.stage, Look()), []
        return wholes[self._followed]

    def lost_hook(self) -> str:
        """Why a Python process of the job has no hook, if one has none."""
        for pid, process in self._processes.items():
            if pid in self._looks or not re.fullmatch(r"python[\d.]*", process.name):
                continue
            if flag := next((w for w in process.argv[1:3] if re.fullmatch(r"-\w*[IES]\w*", w)), 0):
                return f"python {flag} leaves the hook out, so its loops could not be read"
            variables = readings.environment(pid)
            if VARIABLE in variables and "hook/site" not in variables.get("PYTHONPATH", ""):
                return (
                    "it sets PYTHONPATH afresh, which lost the hook that reads its loops; "
                    "PYTHONPATH=.:$PYTHONPATH keeps it"
                )
        return ""
