"""NVIDIA GPUs through NVML. No other module sees pynvml's types or errors."""

import ctypes
import os
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ecosched.errors import InputError
from ecosched.tracker import readings
from ecosched.tracker.meters import hardware
from ecosched.tracker.meters.charges import UNKNOWN_GPU_W as UNKNOWN_GPU_W
from ecosched.tracker.meters.charges import Charge, PowerRecord, Use

ENERGY_COUNTER, POWER_READING = "NVML energy counter", "NVML power readings"
_CUDA_FILES = ("/dev/nvidia-uvm", "/dev/dxg")  # open in any CUDA program; the second on WSL
_CONTEXT_BYTES = 100_000_000  # less than any CUDA context takes
_COUNTER_PERIOD_S = 0.5  # the counter moves about ten times a second
_UTILISATION_LASTS_S = 2.0  # the driver samples processes less often than a pilot asks


@dataclass(frozen=True)
class Gpu:
    uuid: str
    limit_w: float | None  # its power limit, else its model's TDP
    name: str = ""


def _ask(function: str, *arguments: Any) -> Any:
    """The answer, or None where this driver, device or binding has none."""
    import pynvml

    try:
        return getattr(pynvml, function)(*arguments)
    except Exception:  # a binding and driver of different ages raise more than NVMLError
        return None


def _describe(uuid: str, handle: Any) -> Gpu:
    name = _ask("nvmlDeviceGetName", handle) or ""
    milliwatts = _ask("nvmlDeviceGetPowerManagementLimit", handle)
    return Gpu(uuid, milliwatts / 1000 if milliwatts else hardware.find_gpu_tdp_w(name), name)


def _may_have_driver() -> bool:
    """Far quicker than importing pynvml, which would open the same library."""
    with suppress(OSError):
        return "pynvml" in sys.modules or bool(ctypes.CDLL("libnvidia-ml.so.1"))
    return False


def list_gpus() -> list[Gpu]:
    if not _may_have_driver():
        return []
    _ask("nvmlInit")
    indices = range(_ask("nvmlDeviceGetCount") or 0)
    handles = filter(None, (_ask("nvmlDeviceGetHandleByIndex", index) for index in indices))
    return [_describe(uuid, h) for h in handles if (uuid := _ask("nvmlDeviceGetUUID", h))]


def driver_trouble() -> str | None:
    """Why an installed driver cannot be used. None if it can, or if there is none."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return None if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else str(error)
    return None


def visible_gpus(gpus: list[Gpu], setting: str | None) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: a bad entry hides all that follow it."""
    if setting is None or not gpus:
        return gpus
    visible: list[Gpu] = []
    for entry in (part.strip() for part in setting.split(",")):
        if entry.startswith("MIG-"):
            raise InputError(
                "CUDA_VISIBLE_DEVICES names a MIG slice, and slices report no energy.",
                "Name a whole GPU, or set it to nothing to run on the CPU.",
            )
        if entry.isdecimal():
            matches = gpus[int(entry) : int(entry) + 1]
        else:
            matches = [g for g in gpus if entry.startswith("GPU-") and g.uuid.startswith(entry)]
        if len(matches) != 1 or matches[0] in visible:
            break
        visible += matches
    return visible


def _exists(pid: int) -> bool:
    try:
        os.getsid(pid)
    except ProcessLookupError:
        return False
    except (OSError, OverflowError):
        pass
    return pid > 0


class _Energy:
    """A whole GPU's energy: by its counter, else its power, else a model."""

    def __init__(self, handle: Any, limit_w: float | None) -> None:
        self._handle = handle
        self._record = PowerRecord(limit_w)
        self._counter_mj: int | None = None

    def _counted_j(self, span_s: float) -> float | None:
        before_mj = self._counter_mj
        self._counter_mj = _ask("nvmlDeviceGetTotalEnergyConsumption", self._handle)
        if before_mj is None or not self._counter_mj:
            return None
        joules: float = (self._counter_mj - before_mj) / 1000
        # A counter that fell was reset by a driver reload.
        if not 0 <= joules <= self._record.ceiling_w * (span_s + _COUNTER_PERIOD_S):
            return None
        if span_s > _COUNTER_PERIOD_S:
            if not joules:
                return None
            self._record.last_w = joules / span_s
        return joules

    def read(self, span_s: float) -> tuple[float, str | None]:
        if (joules := self._counted_j(span_s)) is not None:
            return joules, ENERGY_COUNTER
        milliwatts = _ask("nvmlDeviceGetPowerUsage", self._handle) or 0
        if (joules := self._record.from_power(milliwatts / 1000, span_s)) is not None:
            return joules, POWER_READING
        rates = _ask("nvmlDeviceGetUtilizationRates", self._handle)
        return self._record.modelled(rates.gpu / 100 if rates else None, span_s), None


def sensor_of(gpu: Gpu) -> str | None:
    """The best sensor that answers."""
    handle = _ask("nvmlDeviceGetHandleByUUID", gpu.uuid)
    if not handle:
        return None
    energy = _Energy(handle, gpu.limit_w)
    energy.read(0)
    return energy.read(0)[1]


class _Users:
    """Works out the job's part in one GPU."""

    def __init__(self, uuid: str, handle: Any, reserved: bool) -> None:
        self.seen = False
        self._uuid, self._handle, self._reserved = uuid, handle, reserved
        self._ours: set[int] = set()
        self._present: Use | None = None
        earlier = self._listed("Compute")
        self._lists_processes, self._strangers = earlier is not None, set(earlier or ())
        self._memory_before_bytes = self._memory_bytes()
        self._sampled_us, self._sampled_ago_s = 0, 0.0
        self._utilisation: Counter[int] = Counter()

    def _listed(self, kind: str) -> dict[int, int | None] | None:
        """Each process's GPU memory. Older drivers lack the newest form of the call."""
        for version in ("_v3", "_v2"):
            running = _ask(f"nvmlDeviceGet{kind}RunningProcesses{version}", self._handle)
            if running is not None:
                return {process.pid: process.usedGpuMemory for process in running}
        return None

    def _memory_bytes(self) -> int:
        memory = _ask("nvmlDeviceGetMemoryInfo", self._handle)
        return int(memory.used) if memory else 0

    def read(self, job_pids: set[int], span_s: float) -> Use | None:
        self._sampled_ago_s += span_s
        listed = self._listed("Compute")
        running = dict(listed or {})
        # The driver lists a process for a moment after its end.
        known = job_pids | self._ours
        if not known & running.keys():  # a desktop draws on the GPU too, and is no rival
            drawing = self._listed("Graphics") or {}
            running |= {pid: size for pid, size in drawing.items() if pid in known}
        self._ours = known & running.keys()
        if self._ours:
            present: Use | None = self._split(running)
        elif listed is None and self._lists_processes:
            present = self._present  # it has stopped answering, and the job is presumably still on
        elif listed is None or (not listed and "microsoft" in os.uname().release.lower()):
            present = self._by_memory(job_pids)
        else:
            present = self._by_arrival(running, job_pids)
        self.seen |= present is not None
        # The interval in which the job left the GPU is still the job's.
        use, self._present = present or self._present, present
        if use or not self._reserved:
            return use
        if any(map(_exists, running)):
            return Use(0, f"Other processes used {self._uuid}; their energy is left out.")
        unknown = f"{self._uuid} has processes that cannot be told from the job's; all count."
        return Use(1, unknown if running else None)

    def _split(self, running: dict[int, int | None]) -> Use:
        memory_bytes = sum(running[pid] or 0 for pid in self._ours) or None
        if len(self._ours) == len(running):
            return Use(1, None, memory_bytes)
        samples = _ask("nvmlDeviceGetProcessUtilization", self._handle, self._sampled_us) or []
        fresh: Counter[int] = Counter()
        for sample in samples:
            if sample.timeStamp > self._sampled_us and sample.smUtil <= 100:
                fresh[sample.pid] += sample.smUtil
        self._sampled_us = max([self._sampled_us, *(sample.timeStamp for sample in samples)])
        if fresh or self._sampled_ago_s > _UTILISATION_LASTS_S:
            self._utilisation, self._sampled_ago_s = fresh, 0.0
        if total := sum(self._utilisation[pid] for pid in running):
            share, basis = sum(self._utilisation[pid] for pid in self._ours) / total, "utilisation"
        else:
            share, basis = len(self._ours) / len(running), "process"
        return Use(share, f"{self._uuid} was shared; its energy is split by {basis}.", memory_bytes)

    def _by_arrival(self, running: dict[int, int | None], job_pids: set[int]) -> Use | None:
        """In a container the driver may give the host's pids, which mean nothing here."""
        self._strangers = {pid for pid in running if pid in self._strangers or _exists(pid)}
        arrived = running.keys() - self._strangers
        if not arrived or not self._may_be_the_jobs(job_pids):
            return None
        share = len(arrived) / len(running)
        doubt = (
            f"Processes that came to {self._uuid} after the job began are taken to be the job's."
        )
        memory_bytes = sum(running[pid] or 0 for pid in arrived) or None
        return Use(share, None if self._reserved and share == 1 else doubt, memory_bytes)

    def _may_be_the_jobs(self, job_pids: set[int]) -> bool:
        if self._reserved or self._present:
            return True
        paths = (path for pid in job_pids for path in readings.open_files(pid).values())
        return any(path.endswith(_CUDA_FILES) for path in paths)

    def _by_memory(self, job_pids: set[int]) -> Use | None:
        """WSL lists no processes, but memory still shows the job."""
        grown_bytes = self._memory_bytes() - self._memory_before_bytes
        if grown_bytes <= _CONTEXT_BYTES or not self._may_be_the_jobs(job_pids):
            return None
        doubt = f"{self._uuid} does not list its processes; its memory grew, so all of it counts."
        return Use(1, None if self._reserved else doubt, grown_bytes)


class GpuMeter:
    def __init__(self, uuids: list[str], reserved: bool) -> None:
        self.missing: list[str] = []
        self._devices: list[tuple[Gpu, _Energy, _Users]] = []
        if uuids:
            _ask("nvmlInit")
        for uuid in uuids:
            if handle := _ask("nvmlDeviceGetHandleByUUID", uuid):
                gpu = _describe(uuid, handle)
                users = _Users(uuid, handle, reserved)
                self._devices.append((gpu, _Energy(handle, gpu.limit_w), users))
            else:
                self.missing.append(uuid)

    def read(self, job_pids: set[int], span_s: float) -> list[Charge]:
        charges = []
        for gpu, energy, users in self._devices:
            joules, sensor = energy.read(span_s)
            if (use := users.read(job_pids, span_s)) and span_s:
                charges.append(use.charge(gpu.uuid, gpu.name or "NVIDIA GPU", joules, sensor))
        return charges

    def used_count(self) -> int:
        return sum(users.seen for _, _, users in self._devices)
