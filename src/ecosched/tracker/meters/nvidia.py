"""NVIDIA GPUs as NVML lists them. No other module sees pynvml's errors."""

import ctypes
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ecosched.tracker.meters import hardware
from ecosched.tracker.meters.charges import UNKNOWN_GPU_W

SLICE_PREFIX = "MIG-"
OLD_BINDING = (
    "An old pynvml is installed, which may miss a job's use of a GPU. Where ecosched is installed, "
    "run: pip uninstall pynvml && pip install --force-reinstall nvidia-ml-py"
)
_MOST_SLICES = 7
_JETSON_W = 15.0  # a judgement: whole modules draw 7 to 60 W
_BUSY_LOAD = 0.75
# Of a GPU's memory. The second where the job is known to fit, or a desktop's part is not known.
_FILLED_SHARE, _SURELY_FILLED_SHARE = 0.25, 0.5
_DESKTOP_BYTES = 2e9  # a program that both draws and computes is a real rival above this


@dataclass(frozen=True)
class Gpu:
    """A whole GPU, or a MIG slice of one."""

    uuid: str
    limit_w: float | None  # its power limit, else its model's TDP; for a slice, its part of that
    name: str = ""
    memory_bytes: int | None = None
    parent: str | None = None  # of a slice
    handle: Any = field(default=None, compare=False, repr=False)

    @property
    def is_slice(self) -> bool:
        return self.uuid.startswith(SLICE_PREFIX)


class Rivals(NamedTuple):
    """What holds a GPU now, a desktop aside."""

    pids: list[int] | None  # largest first; None where the driver lists no processes
    held_bytes: int
    free_bytes: int
    load: float

    def fill(self, gpu: Gpu, needed_bytes: int | None) -> bool:
        share = _SURELY_FILLED_SHARE if needed_bytes or self.pids is None else _FILLED_SHARE
        is_cramped = gpu.memory_bytes and self.free_bytes < (needed_bytes or 0)
        if self.pids and (self.load > _BUSY_LOAD or is_cramped):
            return True
        return bool(gpu.memory_bytes and self.held_bytes > share * gpu.memory_bytes)


def ask(function: str, *arguments: Any) -> Any:
    """The answer, or None where this driver, device or binding has none."""
    try:
        import pynvml

        answer = getattr(pynvml, function)(*arguments)
    except Exception:  # a binding and driver of different ages raise more than NVMLError
        return None
    return answer.decode(errors="replace") if isinstance(answer, bytes) else answer  # before 11.5


def _described(handle: Any, limit_w: float | None = None, parent: str | None = None) -> Gpu:
    name, memory = ask("nvmlDeviceGetName", handle) or "", ask("nvmlDeviceGetMemoryInfo", handle)
    limit_w = limit_w or (ask("nvmlDeviceGetPowerManagementLimit", handle) or 0) / 1000
    limit_w = limit_w or (_JETSON_W if "(nvgpu)" in name else hardware.find_gpu_tdp_w(name))
    uuid = ask("nvmlDeviceGetUUID", handle) or ""
    return Gpu(uuid, limit_w, name, memory.total if memory else None, parent, handle)


def _slices(gpu: Gpu) -> Iterator[Gpu]:
    most = ask("nvmlDeviceGetMaxMigDeviceCount", gpu.handle) or 0
    for index in range(most):
        if handle := ask("nvmlDeviceGetMigDeviceHandleByIndex", gpu.handle, index):
            size = re.search(r"(\d)g\.", ask("nvmlDeviceGetName", handle) or "")  # MIG 3g.20gb
            limit_w = (gpu.limit_w or UNKNOWN_GPU_W) * int(size[1] if size else 1) / most
            yield _described(handle, limit_w, gpu.uuid)


def unlisted_slice(uuid: str) -> Gpu:
    """One that CUDA_VISIBLE_DEVICES names and NVML does not. It is taken to be the smallest."""
    return Gpu(uuid, UNKNOWN_GPU_W / _MOST_SLICES, "MIG slice")


def _may_have_driver() -> bool:
    """Far quicker than importing pynvml, which would open the same library."""
    with suppress(OSError):
        return "pynvml" in sys.modules or bool(ctypes.CDLL("libnvidia-ml.so.1"))
    return False


def list_gpus() -> list[Gpu]:
    """In the order of the PCI bus. A GPU that is cut up gives way to its slices."""
    if not _may_have_driver():
        return []
    ask("nvmlInit")
    indices = range(ask("nvmlDeviceGetCount") or 0)
    handles = filter(None, (ask("nvmlDeviceGetHandleByIndex", index) for index in indices))
    parts = (list(_slices(gpu)) or [gpu] for gpu in map(_described, handles))
    return [gpu for each in parts for gpu in each if gpu.uuid]


def driver_trouble() -> str | None:
    """Why an installed driver cannot be used. None if it can, or if there is none."""
    if not _may_have_driver():
        return None
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception as error:
        return None if type(error).__name__ == "NVMLError_LibraryNotFound" else str(error)
    return None


def has_old_binding() -> bool:
    """The abandoned `pynvml` package installs itself over nvidia-ml-py."""
    binding = sys.modules.get("pynvml")
    return bool(binding) and not hasattr(binding, "nvmlDeviceGetComputeRunningProcesses_v3")


def processes_on(gpu: Gpu, kind: str = "Compute") -> dict[int, int] | None:
    """Each one's GPU memory, or 0 if unknown. Older drivers lack the newer forms of the call."""
    for version in ("_v3", "_v2", ""):
        running = ask(f"nvmlDeviceGet{kind}RunningProcesses{version}", gpu.handle)
        if running is not None:
            pids = [process.pid for process in running]  # a sandbox gives all the same one
            return {n: sum(p.usedGpuMemory or 0 for p in running if p.pid == n) for n in pids}
    return None


def used_bytes(gpu: Gpu) -> int | None:
    memory = ask("nvmlDeviceGetMemoryInfo", gpu.handle)
    return int(memory.used) if memory else None


def load_of(gpu: Gpu) -> float | None:
    rates = ask("nvmlDeviceGetUtilizationRates", gpu.handle)
    return rates.gpu / 100 if rates else None


def rivals_on(gpu: Gpu) -> Rivals:
    listed, drawing = processes_on(gpu), processes_on(gpu, "Graphics") or {}
    computing = {
        pid: size
        for pid, size in (listed or {}).items()
        if pid not in drawing or size > _DESKTOP_BYTES
    }
    # Another container's processes are not listed, but their memory shows.
    in_use_bytes = used_bytes(gpu) or 0
    return Rivals(
        None if listed is None else sorted(computing, key=lambda pid: -computing[pid]),
        max(sum(computing.values()), in_use_bytes - sum(drawing.values())),
        (gpu.memory_bytes or 0) - in_use_bytes,
        load_of(gpu) or 0.0,
    )
