"""What every service has in common, and how one user reaches them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, ClassVar

from ecosched.config import Config, parse_url
from ecosched.data.regions import Region
from ecosched.data.services.client import Client
from ecosched.data.slots import Slot
from ecosched.data.sources import forbids_network
from ecosched.formats.numbers import HIGHEST_G_PER_KWH
from ecosched.formats.units import DAY_S, HOUR_S, MINUTE_S

# The names that WattTime's own client reads.
_OTHER_VARIABLES = {"watttime_user": "WATTTIME_USER", "watttime_password": "WATTTIME_PASSWORD"}


@dataclass(frozen=True)
class Access:
    """The environment beats the config. For a queued job it is the submitter's environment."""

    config: Config
    environment: Mapping[str, str] = field(repr=False)
    in_background: bool = False  # nobody is waiting for this process

    @property
    def offline(self) -> bool:
        return self.config.offline or forbids_network(self.environment)

    def from_environment(self, key: str) -> str | None:
        variable = f"ECOSCHED_{key.upper()}"
        names = (variable, _OTHER_VARIABLES.get(key, variable))
        text = next(filter(None, map(self.environment.get, names)), None)
        return parse_url(text, variable) if text and key.endswith("_url") else text

    def setting(self, key: str) -> str:
        return self.from_environment(key) or getattr(self.config, key) or ""

    def fingerprint(self, keys: Iterable[str]) -> str:
        """Short enough to say nothing about a key, long enough to notice a new one."""
        return hashlib.sha256(ascii([*map(self.setting, keys)]).encode()).hexdigest()[:4]


@dataclass
class Harvest:
    """What the requests of one visit brought. It is kept even if a later request fails."""

    slots: dict[str, list[Slot]] = field(default_factory=dict)  # by area
    issued_at: float | None = None
    remarks: list[str] = field(default_factory=list)

    def add(self, area: str, slots: Iterable[Slot]) -> None:
        self.slots[area] = [*self.slots.get(area, []), *slots]


class Service(ABC):
    """One visit to a service, about one area. Replies are parsed by plain functions."""

    name: ClassVar[str]
    title: ClassVar[str]
    basis: ClassVar[str]
    default_url: ClassVar[str]
    credentials: ClassVar[tuple[str, ...]] = ()  # the settings that it cannot do without
    fresh_s: ClassVar[float] = 30 * MINUTE_S
    revised_within_s: ClassVar[float] = HOUR_S  # how long after a slot its figure may change
    first_history_s: ClassVar[float] = 7 * DAY_S
    is_slow: ClassVar[bool] = False  # then only a background process asks it

    def __init__(self, client: Client, access: Access, area: str, now: float) -> None:
        self.client = client
        self.access = access
        self.area = area
        self.now = now
        self.harvest = Harvest()

    @classmethod
    def url_setting(cls) -> str:
        return f"{cls.name.replace('-', '_')}_url"

    @staticmethod
    @abstractmethod
    def area_of(region: Region) -> str | None:
        """The service's own name for a region, if it covers it."""

    @staticmethod
    def is_default_for(area: str) -> bool:
        """Elsewhere it is used only when pinned."""
        return True

    @abstractmethod
    def fetch_recent(self, since: float) -> None:
        """Harvest the forecast, and what was observed from `since` until now."""

    @abstractmethod
    def fetch_history(self, start: float, end: float) -> None:
        """Harvest what was observed in a span."""


def moment(text: str) -> float:
    stamp = datetime.fromisoformat(text)
    return (stamp if stamp.tzinfo else stamp.replace(tzinfo=UTC)).timestamp()


def spelled(at: float, pattern: str = "%Y-%m-%dT%H:%M:%SZ") -> str:
    return datetime.fromtimestamp(at, UTC).strftime(pattern)


def intensity(value: Any, g_per_unit: float = 1.0) -> float | None:
    """None for a null, and for anything else that no grid emits."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value * g_per_unit if 0 <= value * g_per_unit <= HIGHEST_G_PER_KWH else None


def pieces(start: float, end: float, longest_s: float) -> Iterator[tuple[float, float]]:
    while start < end:
        yield start, min(start + longest_s, end)
        start += longest_s
