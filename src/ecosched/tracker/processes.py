"""A job's process tree: who belongs to it, what it has used, and signalling all of it."""

import ctypes
import os
import resource
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

RUN_MARKER = "ECOSCHED_RUN"
_PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Identity:
    """A pid alone may be someone else's by now."""

    pid: int
    boot_id: str
    start: float

    @classmethod
    def of(cls, pid: int) -> "Identity":
        if sys.platform != "linux":
            return cls(pid, "", psutil.Process(pid).create_time())
        # Clock ticks since boot: unlike create_time(), a clock change does not move them.
        ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
        return cls(pid, Path("/proc/sys/kernel/random/boot_id").read_text().strip(), int(ticks))

    def find(self) -> psutil.Process | None:
        with suppress(OSError, psutil.Error):
            process = psutil.Process(self.pid)
            if Identity.of(self.pid) == self and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


@dataclass(frozen=True)
class TreeUsage:
    pids: set[int]
    cpu_s: float
    memory_bytes: int


def keep_orphans() -> None:
    """Become the parent of the job's orphans, which would otherwise leave the tree."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def marked_processes(marker: str) -> list[psutil.Process]:
    """Processes that inherited a run's marker, however they were re-parented since."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(RUN_MARKER) == marker:
                found.append(process)
    return found


def _child_pids(pid: int) -> list[int]:
    # Far cheaper than psutil's scan of every process on a busy host.
    pids: list[int] = []
    with suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{task}/children", "rb") as file:
                pids += map(int, file.read().split())
    return pids


class ProcessTree:
    """This process's descendants, and any adopted processes with theirs."""

    def __init__(self) -> None:
        self._members: dict[int, psutil.Process] = {}
        self._kernel_lists_children = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
        self._own_cpu_s: dict[psutil.Process, float] = {}
        self._polled_cpu_s = 0.0
        self._cpu_s = 0.0

    def adopt(self, others: list[psutil.Process]) -> None:
        self._members |= {process.pid: process for process in others}

    def _children(self, pid: int) -> list[int]:
        if self._kernel_lists_children:
            return _child_pids(pid)
        with suppress(psutil.Error):
            return [child.pid for child in psutil.Process(pid).children()]
        return []

    def _refresh(self) -> list[psutil.Process]:
        """Members, parents first: a child reaped in between is then missed once, never doubled."""
        members = {pid: p for pid, p in self._members.items() if p.is_running()}
        pending = [os.getpid(), *members]
        while pending:
            for pid in self._children(pending.pop()):
                if pid not in members:
                    with suppress(psutil.Error):
                        members[pid] = psutil.Process(pid)
                        pending.append(pid)
        self._members = members
        return list(members.values())

    def alive(self) -> list[psutil.Process]:
        living = []
        for process in self._refresh():
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
        return living

    def usage(self) -> TreeUsage:
        reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
        waited_cpu_s = reaped.ru_utime + reaped.ru_stime
        own_cpu_s, private_bytes, largest_bytes = {}, 0, 0
        for process in self._refresh():
            with suppress(psutil.Error), process.oneshot():
                times, memory = process.cpu_times(), process.memory_info()
                own_cpu_s[process] = times.user + times.system
                waited_cpu_s += own_cpu_s[process] + times.children_user + times.children_system
                self._polled_cpu_s += own_cpu_s[process] - self._own_cpu_s.get(process, 0.0)
                shared_bytes = getattr(memory, "shared", 0)
                private_bytes += memory.rss - shared_bytes
                largest_bytes = max(largest_bytes, shared_bytes)
        self._own_cpu_s = own_cpu_s
        # Both are lower bounds: polling misses brief children, waiting misses unwaited ones.
        self._cpu_s = max(self._cpu_s, waited_cpu_s, self._polled_cpu_s)
        return TreeUsage(set(self._members), self._cpu_s, private_bytes + largest_bytes)

    def signal(self, signal_number: int) -> None:
        for process in self.alive():
            with suppress(psutil.Error):
                process.send_signal(signal_number)
