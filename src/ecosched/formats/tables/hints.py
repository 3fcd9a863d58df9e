"""What the user can say about an intensity file, to settle whatever it leaves open."""

from dataclasses import dataclass, fields
from datetime import UTC, tzinfo
from typing import TYPE_CHECKING

from ecosched.errors import InputError

if TYPE_CHECKING:
    from ecosched.config import Config

CHOICES = {
    "dates": ("day-first", "month-first"),
    "decimal": ("point", "comma"),
    "duplicates": ("first", "last", "mean"),
}


@dataclass(frozen=True)
class FileHints:
    """Each is an option `--intensity-NAME` and a setting `intensity_NAME`."""

    column: str | None = None
    time_column: str | None = None
    timezone: str | None = None
    dates: str | None = None
    decimal: str | None = None
    unit: str | None = None
    duplicates: str | None = None
    where: str | None = None

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (text := getattr(self, name)) not in (None, *choices):
                raise InputError(
                    f"--intensity-{name}: {text!r} cannot be used.", f"Give {' or '.join(choices)}."
                )
        self.zone()

    @classmethod
    def of_config(cls, config: "Config") -> "FileHints":
        return cls(**{f.name: getattr(config, f"intensity_{f.name}") for f in fields(cls)})

    def over(self, others: "FileHints") -> "FileHints":
        return FileHints(**{k: v or getattr(others, k) for k, v in vars(self).items()})

    def zone(self) -> tzinfo | None:
        from zoneinfo import ZoneInfo, available_timezones

        from ecosched.formats.tables.stamps import fixed_offset
        from ecosched.formats.times import local_zone

        if self.timezone is None:
            return None
        wanted = self.timezone.strip().lower()
        if wanted in ("utc", "local"):
            return UTC if wanted == "utc" else local_zone()
        if zone := fixed_offset(wanted):
            return zone
        if name := next((n for n in available_timezones() if n.lower() == wanted), None):
            return ZoneInfo(name)
        raise InputError(
            f"--intensity-timezone: {self.timezone!r} is not a time zone.",
            "Give a name such as Europe/Berlin, an offset such as +01:00, or local.",
        )
