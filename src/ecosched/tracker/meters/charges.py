"""What the meters have in common."""

from typing import NamedTuple, Protocol

MEASURED, APPORTIONED, MODELLED = METHODS_BEST_FIRST = ("measured", "apportioned", "modelled")


class Charge(NamedTuple):
    """The job's energy on one device over one interval."""

    joules: float
    method: str
    detail: str
    memory_bytes: int | None = None
    note: str | None = None


class Offer(NamedTuple):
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
