"""What the meters have in common."""

from typing import NamedTuple, Protocol

from ecosched.tracker.meters import hardware

MEASURED, APPORTIONED, MODELLED = METHODS_BEST_FIRST = ("measured", "apportioned", "modelled")
UNKNOWN_GPU_W = 250.0
_PLAUSIBLE_TIMES_LIMIT = 2.0  # some laptops report hundreds of watts at idle


class Charge(NamedTuple):
    """The job's energy on one device over one interval."""

    joules: float
    method: str
    detail: str
    memory_bytes: int | None = None
    note: str | None = None


class Sensing(NamedTuple):
    """What a job would get on this machine, and how to get better."""

    component: str
    device: str
    method: str | None  # None where the device is not metered
    detail: str
    advice: str | None = None


class GpuSource(Protocol):
    def read(self, job_pids: set[int], span_s: float) -> list[Charge]:
        """Since the last call. The first call, with no span, takes baselines."""


class ChipSensor(Protocol):
    name: str

    def read(self) -> tuple[float | None, float | None]:
        """The whole machine's CPU and DRAM joules since the last call, where known."""


class PowerRecord:
    """One GPU's power, as last known."""

    def __init__(self, limit_w: float | None) -> None:
        self._limit_w = limit_w
        self.ceiling_w = _PLAUSIBLE_TIMES_LIMIT * (limit_w or 1000)
        self.last_w: float | None = None

    def from_power(self, watts: float | None, span_s: float) -> float | None:
        """Joules over the span that this reading ends; None if it cannot be believed."""
        if not watts or watts > self.ceiling_w:
            return None
        before_w, self.last_w = self.last_w or watts, watts
        return (before_w + watts) / 2 * span_s

    def modelled(self, load: float | None, span_s: float) -> float:
        if self.last_w:
            return self.last_w * span_s
        share = 1.0 if load is None else hardware.gpu_share_of_tdp(load)
        return (self._limit_w or UNKNOWN_GPU_W) * share * span_s


class Use(NamedTuple):
    """A job's part in a GPU over one interval."""

    share: float
    doubt: str | None = None  # why the GPU's reading is not simply the job's
    memory_bytes: int | None = None

    def charge(self, label: str, model: str, device_j: float, sensor: str | None) -> Charge:
        method, note = APPORTIONED if self.doubt else MEASURED, self.doubt
        if not sensor:
            method, note = MODELLED, f"{label} gave no readings for a time; that gap is modelled."
        detail = f"{model}, {sensor or 'power model'}"
        return Charge(device_j * self.share, method, detail, self.memory_bytes, note)
