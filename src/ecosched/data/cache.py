"""What each service last said about each area, on disk. Nothing here touches the network.

A record is replaced whole, so readers need no lock; writers hold the service's. A damaged
record reads as an empty one and is fetched again.
"""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from ecosched.data import slots
from ecosched.data.slots import AFTER_THE_FACT, Origin, Slot
from ecosched.system import atomic
from ecosched.system.atomic import Stamp, stamp_of

WEATHER_SERVICE = "open-meteo"
WeatherHour = tuple[float | None, float | None, float | None]  # wind, temperature and sunlight


class Failure(NamedTuple):
    text: str
    resting_until: float  # nobody asks again before then...
    access: str  # ...unless the key or the address has changed


@dataclass(frozen=True)
class Record:
    slots: list[Slot] = field(default_factory=list)
    fetched_at: float | None = None  # the latest refresh that brought figures
    issued_at: float | None = None  # of the service's own forecast, if it gave one
    remarks: list[str] = field(default_factory=list)
    asked: list[list[float]] = field(default_factory=list)  # [start, end, when] for history
    failures: dict[str, Failure] = field(default_factory=dict)  # by kind of request

    @cached_property
    def observed(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.origin in AFTER_THE_FACT]

    def has_forecast(self, now: float) -> bool:
        return any(slot.origin == Origin.FORECAST and slot.end > now for slot in self.slots[-1:])

    def with_slots(self, new: list[Slot], now: float) -> "Record":
        """Observations beat forecasts, and a new forecast ends the one before it.

        A figure for the current slot counts as observed only for the part that is over.
        """
        heard = slots.clipped(slots.in_order(s for s in new if s.origin in AFTER_THE_FACT), 0, now)
        forecast = slots.in_order(slot for slot in new if slot.origin == Origin.FORECAST)
        old = [slot for slot in self.slots if slot.origin == Origin.FORECAST]
        if forecast:
            old = slots.clipped(old, 0, forecast[-1].end)
        past = slots.overlay(self.observed, heard)
        return replace(self, slots=slots.overlay(slots.overlay(old, forecast), past))


@dataclass(frozen=True)
class WeatherRecord:
    first_hour: int = 0  # from the Unix epoch
    values: list[WeatherHour] = field(default_factory=list)
    fetched_at: float | None = None
    failure: Failure | None = None


def path_of(folder: Path, service: str, area: str) -> Path:
    return folder / f"{service}.{quote(area, safe='')}.json"


@lru_cache(maxsize=32)
def _read(path: Path, stamp: Stamp | None) -> Record:
    try:
        record = Record(**atomic.read_json(path))
        known = [Slot(float(a), float(b), float(g), origin) for a, b, g, origin in record.slots]
        failures = {kind: Failure(*failure) for kind, failure in record.failures.items()}
    except (AttributeError, OSError, TypeError, ValueError):
        return Record()
    return replace(record, slots=known, failures=failures)


def read(path: Path) -> Record:
    return _read(path, stamp_of(path))


def read_weather(path: Path) -> WeatherRecord:
    try:
        return msgspec.convert(atomic.read_json(path), WeatherRecord)
    except (OSError, ValueError):
        return WeatherRecord()


def write(path: Path, record: Record | WeatherRecord) -> None:
    stored = {f.name: getattr(record, f.name) for f in fields(record)}
    atomic.write_json(path, stored, durable=False)
