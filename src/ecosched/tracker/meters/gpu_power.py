"""From a GPU's readings to a job's charge, whoever made the GPU."""

from typing import NamedTuple

from ecosched.tracker import hardware
from ecosched.tracker.meters.charges import APPORTIONED, MEASURED, MODELLED, Charge

UNKNOWN_GPU_W = 250.0
_PLAUSIBLE_TIMES_LIMIT = 2.0  # some laptops report hundreds of watts at idle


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
