"""This machine's processors, and the power they draw where no sensor says."""

import csv
import ctypes
import math
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_SAME_TDP = 1.15  # a name that fits several entries is used if they agree this well

_CPU_NOISE = (
    r"\((?:r|tm)\)|[®™]|@.*|\b[\d.]+ ?[gm]hz\b|\b(?:with|w/) .*|\b(?:amd )?radeon\b.*|,.*"
    r"|\b\d+th gen\b|\b(?:\d+|dual|triple|quad|six|eight|twelve|sixteen)[- ]cores?\b"
    r"|\b(?:cpu|processor|apu|soc|genuine|technology|virtual)\b"
)
# Words that a table or a brand string may leave out of one and the same part's name.
_CPU_OPTIONAL = {"bronze", "silver", "gold", "platinum", "mobile", "embedded", "series", "ht"}
_CPU_OPTIONAL |= {"x2", "x3", "x4", "x6", "be", "black", "edition", "bionic", "ulv", "lv"}
_CPU_FAMILIES = {"core", "xeon", "pentium", "celeron", "atom", "epyc", "ryzen", "athlon", "phenom"}
_CPU_FAMILIES |= {"duo", "quad", "solo", "extreme"}
_GPU_NOISE = r"\((?:r|tm)\)|\b(?:nvidia|amd|geforce|tesla|quadro|radeon|generation|hbm\w*)\b"


@dataclass(frozen=True)
class Cpu:
    model: str
    tdp_w: float
    threads: int | None
    cores: int | None = None


def _rows_with(table: str, text: str) -> Iterator[list[str]]:
    """Searching the raw table spares a starting supervisor from parsing thousands of rows."""
    with open(os.path.join(os.path.dirname(__file__), "..", "tables", table), "rb") as file:
        raw = zlib.decompress(file.read(), wbits=31).partition(b"\n")[2]
    wanted = text.encode()
    return csv.reader(line.decode() for line in raw.splitlines() if wanted in line)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9.]+\+?", name))


def _cpu_words(name: str) -> set[str]:
    name = " ".join(re.sub(_CPU_NOISE, " ", name.lower()).split())
    name = re.sub(r" 0$", "", name)  # the first Xeon E5s, before there was a v2
    name = re.sub(r"(?<=\d)(l?) ?v(\d)$", r"\1 v\2", name)
    # The first Core i chips put the letter first, and imply the M: "i7 Q 720" is the i7-720QM.
    name = re.sub(r"\b(i[357]) ([qlu]) (\d{3})$", r"\1 \3\2m", name)
    name = re.sub(r"\b(i[357]) ([a-z]) (\d{3})$", r"\1 \3\2", name)
    return _words(re.sub(r"\bcore2\b", "core 2", name))


def _number(words: set[str]) -> str:
    """The longest run of digits: the part number, where there is one."""
    return max(re.findall(r"\d+", " ".join(sorted(words))), key=len, default="")


def _closest(
    wanted: set[str], entries: list[tuple[set[str], list[str]]], *tests: Callable[[set[str]], bool]
) -> list[str] | None:
    """The row that passes the strictest test, unless such rows disagree."""
    for test in (wanted.__eq__, *tests):
        if fitting := [(len(words ^ wanted), row) for words, row in entries if test(words)]:
            watts = [float(row[1]) for _, row in fitting]
            if max(watts) > _SAME_TDP * min(watts):
                return None
            return min(fitting, key=lambda fit: (fit[0], fit[1].count("")))[1]
    return None


def find_cpu(brand: str) -> Cpu | None:
    """The bundled entry for a brand string; None if it names no part, or one that is absent.

    Only the same part counts, since near ones differ a lot: a K, a v2 or a Pro is another chip.
    """
    wanted = _cpu_words(brand)
    if not (number := _number(wanted)):
        return None

    def differs_by(allowed: set[str]) -> Callable[[set[str]], bool]:
        return lambda words: (words <= wanted or wanted <= words) and words ^ wanted <= allowed

    # Without its family, only a part number with a letter in it still tells parts apart.
    lettered = len(number) >= 3 and number not in wanted
    row = _closest(
        wanted,
        [(_cpu_words(row[0]), row) for row in _rows_with("cpus.csv.gz", number)],
        differs_by(_CPU_OPTIONAL | {"intel", "amd"}),
        differs_by(_CPU_OPTIONAL | {"intel", "amd"} | _CPU_FAMILIES if lettered else set()),
    )
    if not row:
        return None
    model, tdp_w, cores, threads = row
    return Cpu(
        model, float(tdp_w), int(threads) if threads else None, int(cores) if cores else None
    )


def _gpu_words(name: str) -> set[str]:
    return _words(re.sub(r"(\d) gb\b", r"\1gb", re.sub(_GPU_NOISE, " ", name.lower())))


def find_gpu_tdp_w(name: str) -> float | None:
    wanted = _gpu_words(name)
    if not wanted:
        return None
    row = _closest(
        wanted,
        [(_gpu_words(row[0]), row) for row in _rows_with("gpus.csv.gz", _number(wanted))],
        lambda words: all(word.endswith("gb") for word in words ^ wanted),
    )
    return float(row[1]) if row else None


RAM_W_PER_GB = 0.3725  # Green Algorithms
# Cloud Carbon Footprint: an AWS vCPU draws 0.74 W idle and 3.5 W fully busy.
UNKNOWN_CPU_W_PER_THREAD = 3.5
CPU_IDLE_SHARE = 0.74 / UNKNOWN_CPU_W_PER_THREAD
_GPU_IDLE_SHARE = 0.1  # a judgement


def cpu_share_of_tdp(load: float) -> float:
    return CPU_IDLE_SHARE + (1 - CPU_IDLE_SHARE) * min(load, 1.0)


def gpu_share_of_tdp(load: float) -> float:
    return max(_GPU_IDLE_SHARE, min(load, 1.0))


@dataclass(frozen=True)
class Processor:
    """The CPUs that this system sees, which in a virtual machine are part of a chip."""

    brand: str
    match: Cpu | None
    threads: int
    chip_threads: int | None
    virtual: bool

    @property
    def w_per_thread(self) -> float:
        if self.match and self.chip_threads:
            return self.match.tdp_w / self.chip_threads
        return UNKNOWN_CPU_W_PER_THREAD

    def watts(self, busy_threads: float) -> float:
        """What they draw together while so many are busy."""
        return self.w_per_thread * self.threads * cpu_share_of_tdp(busy_threads / self.threads)

    def describe(self) -> str:
        if not (self.match and self.chip_threads):
            return f"load model, assuming {UNKNOWN_CPU_W_PER_THREAD:g} W a thread"
        share = f", {self.threads} of {self.chip_threads} threads"
        part = share if self.threads < self.chip_threads else ""
        return f"load model, {self.match.model} ({self.match.tdp_w:g} W){part}"


def read_processor(cpu_info: str, threads: int) -> Processor:
    """From text in the form of /proc/cpuinfo."""

    def value(name: str) -> str:
        found = re.search(rf"^{name}[ \t]*: (.*)", cpu_info, re.M)
        return found[1].strip() if found else ""

    brand = value("model name")
    match = find_cpu(brand)
    virtual = "hypervisor" in value("flags").split() or "(Virtual)" in brand
    chip_threads = None
    if not virtual and value("siblings").isdecimal():
        chip_threads = int(value("siblings"))  # right even with simultaneous multithreading off
    elif match and (match.threads or match.cores):
        chip_threads = match.threads or 2 * (match.cores or 0)
    elif not virtual:
        chip_threads = threads
    return Processor(brand, match, threads, chip_threads, virtual)


def _cpu_info() -> str:
    with suppress(OSError):
        if sys.platform == "darwin":
            brand, size = ctypes.create_string_buffer(256), ctypes.c_size_t(255)
            name = b"machdep.cpu.brand_string"
            ctypes.CDLL(None).sysctlbyname(name, brand, ctypes.byref(size), None, ctypes.c_size_t())
            return "model name : " + brand.value.decode(errors="replace")
        with open("/proc/cpuinfo", errors="replace") as file:
            return file.read(8192)  # the first CPU; asking about hundreds is slow
    return ""


@cache
def processor() -> Processor:
    return read_processor(_cpu_info(), os.cpu_count() or 1)


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@cache
def _cgroups(controller: str, root: Path) -> list[Path]:
    """This process's and all above it, since each one's limit binds. In version 1 and 2 alike."""
    tops = {root / "sys/fs/cgroup": "/", root / "sys/fs/cgroup" / controller: "/"}
    with suppress(OSError, ValueError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                tops[root / "sys/fs/cgroup" / (controllers and controller)] = path
    inside = [(top, Path(path.lstrip("/"))) for top, path in tops.items()]
    return [top / part for top, own in inside for part in (own, *own.parents)]


def usable_memory_bytes(root: Path = Path("/")) -> int:
    """The machine's, or less where a container or a cgroup sets a limit."""
    limits_bytes = [memory_bytes()]
    for group in _cgroups("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # "max" is no limit
                limits_bytes.append(int((group / name).read_text()))
    return min(limits_bytes)


def usable_cpus(root: Path = Path("/")) -> int:
    """The machine's CPUs, less what a container or a cpuset withholds."""
    count = os.cpu_count()
    if hasattr(os, "sched_getaffinity"):
        # Not this process's own share of them: asked for all, the kernel grants what it may.
        own = os.sched_getaffinity(0)
        with suppress(OSError):
            os.sched_setaffinity(0, own | set(range(os.sysconf("SC_NPROCESSORS_CONF"))))
        count = len(os.sched_getaffinity(0))
        with suppress(OSError):
            os.sched_setaffinity(0, own)
    for group in _cgroups("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                count = min(count or 1, math.ceil(quota / period)) if quota > 0 else count
    return count or 1
