"""The time zone that a title, a cell or a remark states."""

import re
from datetime import UTC, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from zoneinfo import ZoneInfo, available_timezones

# Most abbreviations name several zones, or are also written for their summer time. These do not.
_SURE = {"kst": 9, "jst": 9, "sgt": 8, "hkt": 8, "awst": 8, "sast": 2, "pkt": 5, "msk": 3}
ABBREVIATIONS = (
    r"[cewm]es?[tz]|[bi]st|[aecmph][sd]t|[ecmp]pt|[ecmpl]t(?=\W*$|\))|a[eck][sd]?t|nz?[sd]t|"
    f"brt|art|cls?t|[cew]at|ict|wib|wita?|pht|myt|gst|trt|idt|npt|{'|'.join(_SURE)}"
)
_ABBREVIATION = re.compile(rf"(?<![a-z])(?:{ABBREVIATIONS})(?![a-z])", re.I)
_OFFSET = re.compile(r"((?:utc|gmt) ?[+-] ?|(?<![\w:.])[+-])(\d\d?(?:\.\d+)?):?([0-5]\d)?(?!\d)")
_UTC = re.compile(r"(?<![a-z])(?:utc|gmt|zulu)(?![a-z]| ?[+-] ?\d| offset)|^\W*z\W*$")
_REGIONAL = "locale?|lokal|ortszeit|eastern|central|mountain|pacific|standard|daylight|european"
_ABOUT_ZONES = r"time ?zone|\btz\b|utc offset|times? (?:are|is) local|(?:orts|lokal)zeit|zeitzone"


class UnclearZone(Exception):
    pass


@cache
def _names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


@cache
def _cities() -> set[str]:
    return {name.rpartition("/")[2] for name in _names() if re.match("(?!etc)[a-z]+/", name)}


def named(text: str) -> tzinfo | None:
    return ZoneInfo(name) if (name := _names().get(text.lower())) else None


@lru_cache(maxsize=256)
def stated(text: str, is_prose: bool = False) -> tzinfo | None:
    """None if it states none. In prose only capitals are abbreviations, and +2 is a number."""
    lower = text.lower().replace("\u2212", "-")
    words = lower.replace("_", " ")
    names = re.findall(r"(?<![a-z])[a-z]+/[a-z_/]+(?:[+-]\w+)*", lower)
    zones = {zone for name in names if (zone := named(name))}
    if len(zones) == 1 and ("etc/" in lower or not _UTC.search(words)):
        return zones.pop()
    about_zones = re.search(_ABOUT_ZONES, words)
    short = {each.lower() for each in _ABBREVIATION.findall(text) if each.isupper() or not is_prose}
    hours = {
        (float(at[2]) + int(at[3] or 0) / 60) * (-1 if "-" in at[1] else 1)
        for at in _OFFSET.finditer(words)
        if at[1][1:] or ":" in at[0] or about_zones or not is_prose
    } or {_SURE[each] for each in short if each in _SURE}
    rival = (
        zones or len(short) > 1 or (len(re.findall("utc|gmt", words)) > 1 and _UTC.search(words))
    )
    if len(hours) == 1 and not rival and abs(max(hours)) <= 14:
        return timezone(timedelta(hours=hours.pop()))
    pattern = r"\b[a-z]+(?= time)|(?<=heure )locale" if is_prose else r"\b(?!time|date)[a-z]{4,}"
    places = re.findall(pattern, words)
    elsewhere = any(re.fullmatch(_REGIONAL, each) or each in _cities() for each in places)
    if zones or hours or short or elsewhere or (about_zones and not _UTC.search(words)):
        raise UnclearZone(text)
    return UTC if _UTC.search(words) else None
