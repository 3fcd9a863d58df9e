"""NVIDIA GPUs through NVML. No other module sees pynvml's types or errors."""

from dataclasses import dataclass
from typing import Any

import psutil

from ecosched.errors import InputError

UNKNOWN_GPU_W = 250.0
_PLAUSIBLE_TIMES_LIMIT = 2.0  # some laptops report hundreds of watts at idle
_CONTEXT_BYTES = 100_000_000  # less than any CUDA context takes


@dataclass(frozen=True)
class Gpu:
    uuid: str
    limit_w: float | None


def _ask(function: str, *arguments: Any) -> Any:
    """The answer, or None where this driver or device has none."""
    import pynvml

    try:
        return getattr(pynvml, function)(*arguments)
    except pynvml.NVMLError:
        return None


def _handle(uuid: str) -> Any:
    _ask("nvmlInit")
    return _ask("nvmlDeviceGetHandleByUUID", uuid)


def _limit_w(handle: Any) -> float | None:
    milliwatts = _ask("nvmlDeviceGetPowerManagementLimit", handle)
    return milliwatts / 1000 if milliwatts else None


def list_gpus() -> list[Gpu]:
    _ask("nvmlInit")
    indices = range(_ask("nvmlDeviceGetCount") or 0)
    handles = filter(None, (_ask("nvmlDeviceGetHandleByIndex", index) for index in indices))
    return [Gpu(uuid, _limit_w(h)) for h in handles if (uuid := _ask("nvmlDeviceGetUUID", h))]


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


class _Device:
    def __init__(self, uuid: str, handle: Any) -> None:
        self.uuid = uuid
        self.used = False
        self._handle = handle
        self._limit_w = _limit_w(handle)
        self._counter_mj: int | None = None
        self._last_w: float | None = None
        self._memory_before_bytes = self._memory_bytes()

    def _memory_bytes(self) -> int:
        memory = _ask("nvmlDeviceGetMemoryInfo", self._handle)
        return int(memory.used) if memory else 0

    def joules(self, span_s: float) -> tuple[float, bool]:
        """The whole device's energy over the span, and whether a sensor gave it."""
        before_mj = self._counter_mj
        self._counter_mj = _ask("nvmlDeviceGetTotalEnergyConsumption", self._handle)
        # A counter that fell was reset by a driver reload.
        if before_mj is not None and self._counter_mj is not None and self._counter_mj >= before_mj:
            joules = (self._counter_mj - before_mj) / 1000
            self._last_w = joules / span_s if span_s > 0.5 else self._last_w
            return joules, True
        milliwatts = _ask("nvmlDeviceGetPowerUsage", self._handle)
        ceiling_w = _PLAUSIBLE_TIMES_LIMIT * (self._limit_w or 1000)
        if milliwatts is not None and milliwatts / 1000 <= ceiling_w:
            self._last_w = milliwatts / 1000
            return milliwatts / 1000 * span_s, True
        return (self._last_w or self._limit_w or UNKNOWN_GPU_W) * span_s, False

    def share(self, job_pids: set[int], reserved: bool) -> float:
        running = _ask("nvmlDeviceGetComputeRunningProcesses", self._handle) or []
        pids = {process.pid for process in running}
        ours = pids & job_pids
        if ours:
            self.used = True
            return len(ours) / len(pids)
        if any(psutil.pid_exists(pid) for pid in pids):
            return 0.0
        # In containers and on WSL the pids do not match, but memory still shows the job.
        if self._memory_bytes() - self._memory_before_bytes > _CONTEXT_BYTES:
            self.used = True
        return 1.0 if self.used or reserved else 0.0


class GpuMeter:
    def __init__(self, uuids: list[str], reserved: bool) -> None:
        self.notes: dict[str, None] = {}
        self._reserved = reserved
        self._devices = []
        for uuid in uuids:
            if handle := _handle(uuid):
                self._devices.append(_Device(uuid, handle))
            else:
                self.notes[f"{uuid} could not be opened, so its energy is missing."] = None

    def read(self, job_pids: set[int], span_s: float) -> list[tuple[float, str]]:
        """The job's joules on each GPU it is charged for, with the method."""
        charges = []
        for device in self._devices:
            joules, sensed = device.joules(span_s)
            share = device.share(job_pids, self._reserved)
            if not share or not span_s:
                continue
            if not sensed:
                method = "modelled"
                self.notes[f"{device.uuid} gave no readings for a time; that gap is modelled."] = (
                    None
                )
            elif share < 1:
                method = "apportioned"
                self.notes[f"{device.uuid} was shared; its energy is split by process."] = None
            else:
                method = "measured"
            charges.append((joules * share, method))
        return charges

    def used_count(self) -> int:
        return sum(device.used for device in self._devices)
