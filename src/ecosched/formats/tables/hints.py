"""What the user can say about an intensity file, to settle whatever it leaves open."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, tzinfo

from ecosched.errors import InputError
from ecosched.formats.options import one_of, option, parse_text
from ecosched.formats.times import local_zone

parse_dates, parse_decimal = one_of("day-first", "month-first"), one_of("point", "comma")


def parse_timezone(text: str, name: str) -> str:
    _zone(text, name)
    return text


def _zone(text: str, name: str) -> tzinfo:
    from ecosched.formats.tables import zones

    if (wanted := text.strip().lower()) in ("utc", "local"):
        return UTC if wanted == "utc" else local_zone()
    with suppress(zones.UnclearZone):
        return zones.named(wanted) or zones.in_cell(wanted)
    raise InputError(
        f"{name}: {text!r} is not a time zone.",
        "Give a name such as Europe/Berlin, an offset such as +01:00, or local.",
    )


@dataclass(frozen=True)
class FileHints:
    """Each is a setting too, under its option's keyword."""

    column: str | None = option(
        "--intensity-column", parse_text, "NAME", "The file's column of intensities, or its number."
    )
    time_column: str | None = option(
        "--intensity-time-column", parse_text, "NAME", "Its column of times."
    )
    timezone: str | None = option(
        "--intensity-timezone", parse_timezone, "ZONE", "Of times that name none. Default: UTC."
    )
    dates: str | None = option(
        "--intensity-dates", parse_dates, "ORDER", "day-first or month-first."
    )
    decimal: str | None = option("--intensity-decimal", parse_decimal, "MARK", "point or comma.")
    unit: str | None = option(
        "--intensity-unit", parse_text, "UNIT", "Such as lb/MWh, where the header does not say."
    )
    duplicates: str | None = option(
        "--intensity-duplicates",
        one_of("first", "last", "mean"),
        "KEEP",
        "first, last or mean, where a time has several rows.",
    )
    where: str | None = option(
        "--intensity-where", parse_text, "TEXT", "Read only the rows with this cell, such as DE."
    )

    def over(self, others: "FileHints") -> "FileHints":
        return FileHints(**{k: v or getattr(others, k) for k, v in vars(self).items()})

    def zone(self) -> tzinfo | None:
        return None if self.timezone is None else _zone(self.timezone, "--intensity-timezone")
