"""The CPU's own energy counters, through Linux powercap. They cover the whole machine."""

import time
from contextlib import suppress
from pathlib import Path

from ecosched.tracker.readings import read_bytes

_PLAUSIBLE_W = 2000  # a counter that was reset looks like one that wrapped, but for this
_MIRROR_UJ = 500_000  # of a range of some 65 kJ, so two counters are seldom this near by chance
_LONGEST_GAP_S = 100  # beyond it, a counter may have wrapped twice


class _Counter:
    def __init__(self, zone: Path) -> None:
        self._file = str(zone / "energy_uj")
        self._last_uj = int(read_bytes(self._file))
        package, is_die, _ = read_bytes(str(zone / "name")).partition(b"-die-")
        self._die_of = package if is_die else None
        self._range_uj: int | None = None
        with suppress(OSError, ValueError):
            self._range_uj = int((zone / "max_energy_range_uj").read_text())

    def mirrors(self, earlier: "_Counter") -> bool:
        """AMD's Zen 1 and 2 show the package's one counter under each die. Ask after `joules`."""
        if not self._die_of or self._die_of != earlier._die_of:
            return False
        with suppress(OSError, ValueError):  # however long we were held up between the readings
            now_uj = int(read_bytes(earlier._file))
            return earlier._last_uj - _MIRROR_UJ <= self._last_uj <= now_uj + _MIRROR_UJ
        return False

    def joules(self) -> float | None:
        """Since the last call; None where that cannot be known."""
        before_uj = self._last_uj
        try:
            self._last_uj = int(read_bytes(self._file))
        except (OSError, ValueError):
            self._last_uj = -1
        if before_uj < 0 or self._last_uj < 0:
            return None
        if self._last_uj >= before_uj:
            return (self._last_uj - before_uj) / 1e6
        if self._range_uj is None or self._range_uj < before_uj:
            return None
        return (self._last_uj + self._range_uj - before_uj) / 1e6


def _total(counters: list[_Counter], span_s: float) -> float | None:
    readings = [counter.joules() for counter in counters]
    is_copy = [any(map(counter.mirrors, counters[:n])) for n, counter in enumerate(counters)]
    readings = [joules for joules, copy in zip(readings, is_copy, strict=True) if not copy]
    ceiling_j = _PLAUSIBLE_W * max(span_s, 1)
    known = [joules for joules in readings if joules is not None and joules <= ceiling_j]
    if not readings or len(known) < len(readings) or span_s > _LONGEST_GAP_S:
        return None
    # Some virtual machines and boards have counters that never move.
    return None if span_s > 0.02 and not any(known) else sum(known)


def _zones(powercap: Path, interface: str) -> dict[str, list[Path]]:
    """By kind: package, dram, psys, core or uncore."""
    zones: dict[str, list[Path]] = {}
    for zone in sorted(powercap.glob(f"{interface}:*")):
        with suppress(OSError):
            kind = (zone / "name").read_text().strip().partition("-")[0]
            zones.setdefault(kind, []).append(zone)
    return zones


class Rapl:
    def __init__(self, powercap: Path) -> None:
        self.forbidden = False
        # core and uncore are inside the package, mmio is a second copy, and psys holds them all.
        zones = _zones(powercap, "intel-rapl") or _zones(powercap, "intel-rapl-mmio")
        if "package" in zones or "psys" not in zones:
            self.name = "RAPL"
        else:
            self.name, zones = "RAPL (whole platform)", {"package": zones["psys"][:1]}
        self.files = f"{powercap}/intel-rapl*/energy_uj"
        self._packages = self._open(zones.get("package", []))
        self._drams = self._open(zones.get("dram", []))
        self._read_s = time.monotonic()

    def _open(self, zones: list[Path]) -> list[_Counter]:
        try:
            return [_Counter(zone) for zone in zones]
        except (OSError, ValueError):
            self.forbidden = True
            return []

    def read(self) -> tuple[float | None, float | None]:
        before_s, self._read_s = self._read_s, time.monotonic()
        span_s = self._read_s - before_s
        return _total(self._packages, span_s), _total(self._drams, span_s)
