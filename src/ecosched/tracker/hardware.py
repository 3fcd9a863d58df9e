"""This machine's processors, and the power they draw where no sensor says."""

import csv
import gzip
import math
import os
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

RAM_W_PER_GB = 0.3725  # Green Algorithms
UNKNOWN_CPU_W_PER_THREAD = 3.5  # Cloud Carbon Footprint, a fully busy AWS vCPU

_NOISE = re.compile(
    r"\((?:r|tm)\)|[®™]|@.*|\b(?:with|w/) .*|\b\d+th gen\b|\b\w+-cores?\b"
    r"|\b(?:cpu|processor|apu)\b|\b0\s*(?=@|$)"
)


@dataclass(frozen=True)
class Cpu:
    model: str
    tdp_w: float
    threads: int | None


def _key(name: str) -> str:
    return re.sub(r"[^a-z0-9+]", "", _NOISE.sub(" ", name.lower()))


def find_cpu(brand: str) -> Cpu | None:
    """The bundled entry for a brand string. Only an exact model counts: near ones differ a lot."""
    wanted = _key(brand)
    with gzip.open(Path(__file__).parent / "tables/cpus.csv.gz", "rt", encoding="utf-8") as table:
        for model, tdp_w, threads in list(csv.reader(table))[1:]:
            if model[-1:].lower() == wanted[-1:] and _key(model) == wanted:
                return Cpu(model, float(tdp_w), int(float(threads)) if threads else None)
    return None


def _cpu_info() -> str:
    with suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return "model name : " + subprocess.check_output(query, text=True)
        return Path("/proc/cpuinfo").read_text()
    return ""


@cache
def cpu_w_per_thread() -> float:
    """A busy hardware thread's share of its chip's TDP."""
    info = _cpu_info()
    brand = re.search(r"^model name\s*: (.*)", info, re.M)
    cpu = find_cpu(brand[1]) if brand else None
    if cpu and cpu.threads:
        return cpu.tdp_w / cpu.threads
    if cpu and "hypervisor" not in info:  # a virtual machine sees only part of the chip
        sockets = len(set(re.findall(r"^physical id\s*: (\d+)", info, re.M))) or 1
        return cpu.tdp_w * sockets / (os.cpu_count() or 1)
    return UNKNOWN_CPU_W_PER_THREAD


def usable_cpus() -> int:
    """The machine's CPUs, less what a container or batch allocation withholds."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cgroup = Path("/sys/fs/cgroup")
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            if quota > 0:
                return min(count or 1, math.ceil(quota / period))
    return count or 1
