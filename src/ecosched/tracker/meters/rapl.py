"""The CPU's own energy counters, through Linux powercap. They cover the whole machine."""

from contextlib import suppress
from pathlib import Path

POWERCAP = Path("/sys/class/powercap")


class _Counter:
    def __init__(self, zone: Path) -> None:
        self._file = zone / "energy_uj"
        self._last_uj = int(self._file.read_text())
        self._range_uj: int | None = None
        with suppress(OSError, ValueError):
            self._range_uj = int((zone / "max_energy_range_uj").read_text())

    def joules(self) -> float | None:
        """Since the last call; None where that cannot be known."""
        before_uj = self._last_uj
        try:
            self._last_uj = int(self._file.read_text())
        except (OSError, ValueError):
            self._last_uj = -1
        if before_uj < 0 or self._last_uj < 0:
            return None
        if self._last_uj >= before_uj:
            return (self._last_uj - before_uj) / 1e6
        if self._range_uj is None or self._range_uj < before_uj:
            return None
        return (self._last_uj + self._range_uj - before_uj) / 1e6


def _total(counters: list[_Counter]) -> float | None:
    readings = [counter.joules() for counter in counters]
    known = [joules for joules in readings if joules is not None]
    return sum(known) if readings and len(known) == len(readings) else None


class Rapl:
    def __init__(self, powercap: Path) -> None:
        self._packages: list[_Counter] = []
        self._drams: list[_Counter] = []
        self.notes: list[str] = []
        try:
            # core, uncore, psys and intel-rapl-mmio all overlap the packages.
            for zone in sorted(powercap.glob("intel-rapl:*")):
                name = (zone / "name").read_text().strip()
                if name.startswith("package"):
                    self._packages.append(_Counter(zone))
                elif name == "dram":
                    self._drams.append(_Counter(zone))
        except (OSError, ValueError):
            self._packages, self._drams = [], []
            self.notes.append(
                "The CPU's energy counters cannot be read, so its energy is modelled. An "
                f"administrator can allow reading {powercap}/intel-rapl:*/energy_uj."
            )

    def read(self) -> tuple[float | None, float | None]:
        """Package and DRAM joules since the last call."""
        return _total(self._packages), _total(self._drams)
