"""Apple silicon, through the optional `zeus-apple-silicon` and the I/O registry."""

import os
import re
import sys
from collections import Counter
from typing import Any

from ecosched.tracker import processes
from ecosched.tracker.meters.charges import APPORTIONED, Charge

_LIST_GPU_CLIENTS = ["/usr/sbin/ioreg", "-r", "-l", "-w0", "-c", "AGXDeviceUserClient"]
_LIST_EVERY_S = 2.0
_IDLE_GPU_W = 0.2  # below this there is nothing worth starting a program to share out


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and os.uname().machine == "arm64"


def open_monitor() -> Any:
    """None without the extra, or where macOS does not answer, as in a virtual machine."""
    if not is_apple_silicon():
        return None
    try:
        from zeus_apple_silicon import AppleEnergyMonitor

        monitor = AppleEnergyMonitor()
        monitor.get_cumulative_energy()
    except Exception:
        return None
    return monitor


class _Totals:
    def __init__(self, monitor: Any, *fields: str) -> None:
        self._monitor = monitor
        self._last_mj: dict[str, int | None] = dict.fromkeys(fields)

    def joules(self) -> list[float | None]:
        """Each field's since the last call. A chip may lack any of them."""
        try:
            metrics = self._monitor.get_cumulative_energy()
        except Exception:
            metrics = None
        before_mj = self._last_mj
        self._last_mj = {field: getattr(metrics, field, None) for field in before_mj}
        return [
            None if old is None or not new or new < old else (new - old) / 1000
            for old, new in zip(before_mj.values(), self._last_mj.values(), strict=True)
        ]


class AppleChip:
    name = "Apple's own energy estimates"

    def __init__(self, monitor: Any) -> None:
        self._totals = _Totals(monitor, "cpu_total_mj", "dram_mj")

    def read(self) -> tuple[float | None, float | None]:
        cpu_j, dram_j = self._totals.joules()
        return cpu_j, dram_j


def gpu_time_ns(registry: str) -> Counter[int]:
    """Each process's GPU time so far, from ioreg's listing of the GPU's clients."""
    times: Counter[int] = Counter()
    for client in registry.split("+-o "):
        if creator := re.search(r'"IOUserClientCreator" = "pid (\d+)', client):
            spent = re.findall(r'"accumulatedGPUTime"=(\d+)', client)
            times[int(creator[1])] += sum(map(int, spent))
    return times


class AppleGpu:
    """The display uses it too, so a job pays by its share of the GPU time."""

    def __init__(self, monitor: Any) -> None:
        self._totals = _Totals(monitor, "gpu_mj", "gpu_sram_mj")
        self._times_ns: Counter[int] = Counter()
        self._listed_ago_s = self._share = 0.0

    def read(self, job_pids: set[int], span_s: float) -> list[Charge]:
        joules = sum(filter(None, self._totals.joules()))
        self._listed_ago_s += span_s
        due = self._listed_ago_s >= _LIST_EVERY_S and (self._share or joules > _IDLE_GPU_W * span_s)
        if due or not span_s:
            times_ns = gpu_time_ns(processes.uncounted_output(_LIST_GPU_CLIENTS, timeout_s=2))
            spent_ns = times_ns - self._times_ns
            self._times_ns, self._listed_ago_s = times_ns or self._times_ns, 0.0
            ours_ns = sum(spent_ns[pid] for pid in job_pids) if span_s else 0
            self._share = ours_ns / spent_ns.total() if ours_ns else 0.0
        if not self._share:
            return []
        return [Charge(joules * self._share, APPORTIONED, f"{AppleChip.name}, by GPU time")]
