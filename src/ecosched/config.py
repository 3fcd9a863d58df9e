"""The settings in config.toml."""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import tomlkit
from tomlkit.exceptions import TOMLKitError

from ecosched.errors import InputError
from ecosched.formats import hours, numbers, tariff
from ecosched.formats.numbers import parse_number
from ecosched.formats.times import parse_duration
from ecosched.system import atomic

ISOLATION_CHOICES = ("auto", "copy")
SECRETS = ("electricitymaps_key", "watttime_password", "notify_webhook")
EVENTS = ("start", "end", "fail")
_TEXT_OR_NUMBER = ("intensity", "intensity_column", "intensity_time_column")


@dataclass(frozen=True)
class Config:
    region: str | None = None
    intensity: str | None = None
    pue: float = 1.0
    min_saving: float = 2.0
    max_cpus: int | None = None
    max_memory_gb: float | None = None
    available_hours: str | None = None
    pilot_time: str | None = None
    pilot_isolation: str = "auto"
    pilot_copy_limit_mb: float = 1000.0
    offline: bool = False
    service: str | None = None
    electricitymaps_key: str | None = field(default=None, repr=False)
    watttime_user: str | None = None
    watttime_password: str | None = field(default=None, repr=False)
    electricitymaps_url: str | None = None
    energinet_url: str | None = None
    energy_charts_url: str | None = None
    neso_url: str | None = None
    watttime_url: str | None = None
    ip_lookup_url: str | None = None
    intensity_column: str | None = None
    intensity_time_column: str | None = None
    intensity_timezone: str | None = None
    intensity_dates: str | None = None
    intensity_decimal: str | None = None
    intensity_unit: str | None = None
    intensity_duplicates: str | None = None
    intensity_where: str | None = None
    electricity_price: str | None = None
    gpu_hour_price: float | None = None
    currency: str | None = None
    embodied_co2: str | None = None
    lifetime_years: float = 4.0
    resource_share: float = 1.0
    notify_command: str | None = None
    notify_webhook: str | None = field(default=None, repr=False)
    notify_on: str = "start, end, fail"


def _count(text: str, name: str) -> int:
    if not (text.isdecimal() and int(text) >= 1):
        raise InputError(f"{name}: {text!r} cannot be used.", "Give a whole number, 1 or more.")
    return int(text)


def _duration(text: str, name: str) -> str:
    parse_duration(text, name)
    return text


def _isolation(text: str, name: str) -> str:
    if text not in ISOLATION_CHOICES:
        raise InputError(f"{name}: {text!r} cannot be used.", "Give auto or copy.")
    return text


def _text(text: str, name: str) -> str:
    return text


def _switch(text: str, name: str) -> bool:
    if text.lower() not in ("true", "false", "yes", "no", "1", "0"):
        raise InputError(f"{name}: {text!r} cannot be used.", "Give true or false.")
    return text.lower() in ("true", "yes", "1")


def parse_url(text: str, name: str) -> str:
    """A base address. It is never echoed, since a mistaken one may hold a key."""
    try:
        parts = urlsplit(text.strip())
        plain = parts.hostname and parts.port != 0 and not (parts.query or "@" in parts.netloc)
    except ValueError:
        plain = False
    if not (plain and parts.scheme in ("http", "https")):
        raise InputError(
            f"{name} is not a base address.",
            "Give one such as https://example.org/v4, with no password and no query.",
        )
    return text.strip().rstrip("/")


def _mass(text: str, name: str) -> str:
    numbers.parse_grams(text, name)
    return text


def _events(text: str, name: str) -> str:
    words = re.findall(r"\w+", text.lower())
    if not words or not set(words) <= set(EVENTS):
        raise InputError(f"{name}: {text!r} cannot be used.", "Give any of start, end and fail.")
    return ", ".join(words)


def _webhook(text: str, name: str) -> str:
    if not re.fullmatch(r"https?://[^/\s]\S*", text.strip()):
        raise InputError(f"{name} is not a web address.", "Give one that begins with https://.")
    return text.strip()


PARSERS: dict[str, Callable[[str, str], Any]] = {
    "region": _text,
    "intensity": _text,
    "pue": lambda text, name: parse_number(text, name, 1, 10),
    "min_saving": lambda text, name: parse_number(text.removesuffix("%"), name, 0, 100),
    "max_cpus": _count,
    "max_memory_gb": lambda text, name: parse_number(text, name, 0.001),
    "available_hours": hours.check,
    "pilot_time": _duration,
    "pilot_isolation": _isolation,
    "pilot_copy_limit_mb": lambda text, name: parse_number(text, name, 0),
    "offline": _switch,
    "electricity_price": tariff.check,
    "gpu_hour_price": lambda text, name: parse_number(text, name, 0, 1e9),
    "currency": _text,
    "embodied_co2": _mass,
    "lifetime_years": lambda text, name: parse_number(text, name, 0.01, 100),
    "resource_share": lambda text, name: parse_number(text, name, 0.0001, 1),
    "notify_command": _text,
    "notify_webhook": _webhook,
    "notify_on": _events,
    **dict.fromkeys(("service", "watttime_user", *SECRETS), _text),
    **{key: parse_url for key in Config.__annotations__ if key.endswith("_url")},
    **{key: _text for key in Config.__annotations__ if key.startswith("intensity_")},
}


def check_key(key: str, where: str = "") -> None:
    if key not in PARSERS:
        near = difflib.get_close_matches(key, PARSERS, 1)
        raise InputError(
            f"{where}There is no setting {key!r}.",
            f"Did you mean {near[0]}?" if near else f"The settings are: {', '.join(PARSERS)}.",
        )


def _read(path: Path) -> tomlkit.TOMLDocument:
    try:
        raw = path.read_bytes()
        utf16 = raw.startswith((b"\xff\xfe", b"\xfe\xff"))
        return tomlkit.parse(raw.decode("utf-16" if utf16 else "utf-8-sig"))
    except FileNotFoundError:
        return tomlkit.document()
    except (TOMLKitError, UnicodeError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}", 'Mend it; a line looks like: region = "DE"'
        ) from error


def load(path: Path) -> Config:
    document, values = _read(path), {}
    lines = document.as_string().split("\n")
    for key, value in document.unwrap().items():
        start = re.compile(rf"""[\s\["']*{re.escape(key)}[\s"']*[=.\]]""")
        number = next((n for n, line in enumerate(lines, 1) if start.match(line)), None)
        where = f"{path}, line {number}: " if number else f"{path}: "
        if isinstance(value, dict | list):
            raise InputError(
                f"{where}{key} is a {'section' if isinstance(value, dict) else 'list'}.",
                'Each setting is one line with one value, under no heading: region = "DE"',
            )
        check_key(key, where)
        if PARSERS[key] is _text and not isinstance(value, str) and key not in _TEXT_OR_NUMBER:
            raise InputError(f"{where}{key} must be text.", "Put its value in double quotes.")
        values[key] = PARSERS[key](str(value), where + key)
    return Config(**values)


def save(path: Path, key: str, text: str | None) -> None:
    """Set a key, or remove it when `text` is None, keeping the file's comments."""
    document = _read(path)
    if text is not None or key not in document:
        check_key(key)
    if text is None:
        document.pop(key, None)
    else:
        document[key] = PARSERS[key](text, key)
    atomic.make_private_dir(path.parent)
    atomic.write_text(path.resolve(), tomlkit.dumps(document))
