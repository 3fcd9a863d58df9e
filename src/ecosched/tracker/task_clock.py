"""The kernel's count of the CPU time of every program that this process starts from now on.

It is the one unprivileged count that includes children whom nobody waits for: a software perf
event, which descendants inherit. Hosts with `kernel.perf_event_paranoid` above 2 forbid it.
"""

import ctypes
import os
import struct
import sys
from io import FileIO
from pathlib import Path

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
