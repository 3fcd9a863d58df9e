"""Energy meters. One that fails degrades the record and never stops the job."""

import time
from pathlib import Path

import psutil

from ecosched.tracker import hardware
from ecosched.tracker.meters.nvidia import GpuMeter
from ecosched.tracker.meters.rapl import POWERCAP, Rapl
from ecosched.tracker.processes import TreeUsage
from ecosched.tracker.rundir import MeterState, Sample

_BEST_FIRST = ("measured", "apportioned", "modelled")
_SUSPEND_S = 30  # wall time running this far ahead of the monotonic clock


def _machine_busy_s() -> float:
    times = psutil.cpu_times()
    busy = ("user", "nice", "system", "irq", "softirq")
    return sum(float(getattr(times, part, 0.0)) for part in busy)


class Meters:
    """Turns readings of a process tree into running totals of joules."""

    def __init__(self, gpus: list[str], gpus_reserved: bool, powercap: Path = POWERCAP) -> None:
        self._rapl = Rapl(powercap)
        self._gpus = GpuMeter(gpus, gpus_reserved)
        self._w_per_thread = hardware.cpu_w_per_thread()
        self._methods: dict[str, str] = {}
        self._notes = dict.fromkeys(self._rapl.notes)

    def start(self, usage: TreeUsage, earlier: Sample, state: MeterState) -> Sample:
        """Take baselines. `earlier` and `state` are where a previous supervisor left off."""
        self._methods = dict(state.methods)
        self._notes |= dict.fromkeys(state.notes)
        self._clock_s, self._tree_cpu_s = time.monotonic(), usage.cpu_s
        self._busy_s = _machine_busy_s()
        self._rapl.read()
        self._gpus.read(usage.pids, 0.0)
        self._last = earlier
        return earlier

    def sample(self, usage: TreeUsage) -> Sample:
        now, clock_s, busy_s, last = time.time(), time.monotonic(), _machine_busy_s(), self._last
        span_s, cpu_s = clock_s - self._clock_s, usage.cpu_s - self._tree_cpu_s
        package_j, dram_j = self._rapl.read()
        if now - last.time > span_s + _SUSPEND_S:  # counters may not have survived the sleep
            package_j = dram_j = None

        if package_j is None:
            cpu_j = self._by("cpu", "modelled", cpu_s * self._w_per_thread)
        else:
            # At least one thread's worth, or a dozing job would pay for an idle machine.
            share = cpu_s / max(busy_s - self._busy_s, cpu_s, span_s, 1e-9)
            cpu_j = self._by("cpu", "apportioned", package_j * share)
        if dram_j is None:
            watts = usage.memory_bytes / 1e9 * hardware.RAM_W_PER_GB
            ram_j = self._by("ram", "modelled", watts * span_s)
        else:
            share = min(1.0, usage.memory_bytes / psutil.virtual_memory().total)
            ram_j = self._by("ram", "apportioned", dram_j * share)
        gpu_j = sum(
            self._by("gpu", how, joules) for joules, how in self._gpus.read(usage.pids, span_s)
        )

        self._clock_s, self._tree_cpu_s, self._busy_s = clock_s, usage.cpu_s, busy_s
        self._last = Sample(
            now,
            last.elapsed_s + span_s,
            last.cpu_s + cpu_s,
            last.cpu_j + cpu_j,
            last.gpu_j + gpu_j,
            last.ram_j + ram_j,
        )
        return self._last

    def _by(self, component: str, method: str, joules: float) -> float:
        """A total is labelled with the weakest method that went into it."""
        weakest = max(method, self._methods.get(component, method), key=_BEST_FIRST.index)
        self._methods[component] = weakest
        return joules

    def note(self, text: str) -> None:
        self._notes[text] = None

    def state(self) -> MeterState:
        notes = list(self._notes | self._gpus.notes)
        return MeterState(dict(self._methods), self._gpus.used_count(), notes)
