"""What the kernel says about one process: straight from /proc on Linux, else through psutil.

These run every second for every process of a job, and psutil costs ten times as much.
"""

import ctypes
import os
import signal
import struct
import sys
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import psutil

_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241, "riscv64": 241, "ppc64le": 319}
_SOFTWARE, _TASK_CLOCK, _CLOSE_ON_EXEC = 1, 1, 8
# disabled, inherit, exclude_kernel, exclude_hv, enable_on_exec. This process never execs, so
# its own time stays out. The exclusions need no privilege, and do not stop this clock.
_FLAGS = 1 << 0 | 1 << 1 | 1 << 5 | 1 << 6 | 1 << 12


class TaskClock:
    def __init__(self, counter: FileIO) -> None:
        self._counter = counter

    def __del__(self) -> None:
        self._counter.close()

    @classmethod
    def open(cls) -> "TaskClock | None":
        number = _PERF_EVENT_OPEN.get(os.uname().machine)
        if sys.platform != "linux" or not number or sys.maxsize < 2**32 or _calls_are_filtered():
            return None
        attributes = struct.pack("=IIQ24xQ16x", _SOFTWARE, 64, _TASK_CLOCK, _FLAGS)
        this_process, any_cpu, no_group = 0, -1, -1
        descriptor = ctypes.CDLL(None).syscall(
            ctypes.c_long(number),
            ctypes.create_string_buffer(attributes, 256),
            *map(ctypes.c_long, (this_process, any_cpu, no_group, _CLOSE_ON_EXEC)),
        )
        return cls(FileIO(descriptor)) if descriptor >= 0 else None

    def cpu_s(self) -> float:
        try:
            return int.from_bytes(self._counter.read(8), sys.byteorder) / 1e9
        except OSError:
            return 0.0


def _calls_are_filtered() -> bool:
    """A seccomp filter may answer a call that it does not list by killing the caller."""
    try:
        return b"\nSeccomp:\t2" in Path("/proc/self/status").read_bytes()
    except OSError:
        return True


HAS_PROC = sys.platform == "linux"
TICK_S = 1 / os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_FORKED_WITHOUT_EXEC = 0x40
_SIGCHLD_BIT = 1 << (signal.SIGCHLD - 1)


class Reading(NamedTuple):
    parent: int
    start: float
    ended: bool
    cpu_s: float
    private_bytes: int
    shared_bytes: int = 0
    children_cpu_s: float = 0.0  # of those that it has waited for
    discards_children: bool = False  # it ignores SIGCHLD, so their CPU time is added to nobody's
    inherited_bytes: int | None = None  # of a fork's `private_bytes`, the most that is its parent's


def read_bytes(path: str, limit: int = 4096) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, limit)
    finally:
        os.close(descriptor)


def cpu_clock_s(pid: int) -> float | None:
    """A process's own CPU time, finer than /proc's ticks and for one system call."""
    if not HAS_PROC:
        return None
    try:
        return time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid(3) makes the id
    except OSError:
        return None


def read_process(pid: int, clock_s: float | None) -> Reading | None:
    """None once it is gone."""
    if not HAS_PROC:
        return _read_with_psutil(pid)
    try:
        # proc_pid_stat(5) numbers these fields from 3.
        stat = read_bytes(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        resident, shared = map(int, read_bytes(f"/proc/{pid}/statm").split()[1:3])
        forked = int(stat[6]) & _FORKED_WITHOUT_EXEC
        return Reading(
            int(stat[1]),
            int(stat[19]),
            stat[0] in b"ZX" and int(stat[17]) <= 1,  # threads can outlive the main one
            clock_s or (int(stat[11]) + int(stat[12])) * TICK_S,
            (resident - shared) * _PAGE_BYTES,
            shared * _PAGE_BYTES,
            (int(stat[13]) + int(stat[14])) * TICK_S,
            bool(int(stat[30]) & _SIGCHLD_BIT),
            # It made each page of its own by a page fault.
            max(resident - shared - int(stat[7]), 0) * _PAGE_BYTES if forked else None,
        )
    except (OSError, ValueError, IndexError):
        return None


def birth_mark(process: "psutil.Process") -> float:
    """Tells it from others of its pid. Unlike create_time(), it stays when the clock is set."""
    return float(hash(process) % 2**52)


def _read_with_psutil(pid: int) -> Reading | None:
    import psutil

    try:
        process = psutil.Process(pid)
        with process.oneshot():
            ended = process.status() == psutil.STATUS_ZOMBIE
            cpu_s, resident_bytes = 0.0, 0
            with suppress(psutil.AccessDenied, psutil.ZombieProcess):
                cpu_s, resident_bytes = sum(process.cpu_times()[:2]), process.memory_info().rss
            return Reading(process.ppid(), birth_mark(process), ended, cpu_s, resident_bytes)
    except psutil.Error:
        return None


def open_files(pid: int) -> dict[str, str]:
    """The path behind each descriptor, where the system tells."""
    paths = {}
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                paths[descriptor] = os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return paths


def environment(pid: int) -> dict[str, str]:
    """As a process was started with it, where the system tells."""
    with suppress(Exception):
        if not HAS_PROC:
            import psutil

            return psutil.Process(pid).environ()
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
        return dict(entry.partition("=")[::2] for entry in entries)
    return {}


def kernel_lists_children() -> bool:
    return HAS_PROC and os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def listed_children(pid: int) -> list[int]:
    """Far cheaper than a scan of every process on a busy host."""
    pids: list[int] = []
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return pids
    for thread in threads:
        try:
            with open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as file:
                pids += map(int, file.readall().split())
        except OSError:
            continue
    return pids


def scanned_children() -> dict[int, list[int]]:
    """Every process's children."""
    import psutil

    children: dict[int, list[int]] = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            children.setdefault(process.ppid(), []).append(process.pid)
    return children


def newest_pid() -> bytes | None:
    """While this stays the same, nothing on the machine has started a process."""
    try:
        return read_bytes("/proc/loadavg").rpartition(b" ")[2]
    except OSError:
        return None


def machine_busy_s() -> float:
    """The CPU time that the whole machine has worked since it started."""
    if not HAS_PROC:
        import psutil

        times = psutil.cpu_times()
        return times.user + times.nice + times.system
    try:
        ticks = read_bytes("/proc/stat", 256).split()
        user, nice, system, _, _, irq, softirq = map(int, ticks[1:8])
    except (OSError, ValueError):
        return 0.0
    return (user + nice + system + irq + softirq) * TICK_S
