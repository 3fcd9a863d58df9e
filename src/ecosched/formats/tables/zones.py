"""The time zone that a title, a cell or a remark states."""

import re
from collections.abc import Iterable
from datetime import UTC, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from importlib.resources import files
from zoneinfo import ZoneInfo, available_timezones

# Most abbreviations name several zones, or are also written for their summer time. These do not.
_SURE = {"kst": 9, "jst": 9, "sgt": 8, "hkt": 8, "awst": 8, "sast": 2, "pkt": 5, "msk": 3}
ABBREVIATIONS = (
    r"[cewm]es?[tz]|[bi]st|[aecmph][sd]t|[ecmp]pt|[ecmpl]t(?=\W*$|\))|a[eck][sd]?t|nz?[sd]t|"
    f"brt|art|cls?t|[cew]at|ict|wib|wita?|pht|myt|gst|trt|idt|npt|{'|'.join(_SURE)}"
)
_ABBREVIATION = re.compile(rf"(?<![a-z])(?:{ABBREVIATIONS})(?![a-z])", re.I)
_OFFSET = re.compile(r"((?:utc|gmt) ?[+-] ?|(?<![\w:.])[+-])(\d\d?(?:\.\d+)?):?([0-5]\d)?(?!\d)")
_UTC = re.compile(r"(?<![a-z])(?:utc|gmt|zulu|greenwich)(?![a-z]| ?[+-] ?\d| offset)|^\W*z\W*$")
_USUAL_TITLE = re.compile(r"(?:\W|time|date|stamp|utc|gmt|z|start|end|from|submit|deadline)*")
_COUNTRY_CODE = r"[a-z\d] ?(?![AP]M|[AD]T|HE|ID|TO|[MNT]S|TZ)[A-Z]{2}$"  # as in HourDK
_CAPITALS = re.compile(rf"\((?!ISO|UTC|GMT|UNIX|END|[YMDHSZ]+\))[A-Z]{{2,5}}\)|{_COUNTRY_CODE}")
_WHEN_SAVED = re.compile(r"(?i)(?:export|generat|creat|download|updat).{0,60}?\d:\d\d\S* ?\S*")
_REGIONAL = "lo[ck]al(?:e|time)?|eastern|central|mountain|pacific|standard|daylight|summer|uk|us"
_SOMEONES_TIME = r"\b(?!mean|median)[a-z]{3,}(?:an|ish|ese|nch|tch) time"
_SOMEONES_TIME += r"|\b(?:nem|prevailing) time|market time$|peninsular|日本|北京|한국"
_ABOUT_ZONES = r"time ?zone|\btz\b|utc offset|times? (?:are|is) local|(?:orts|lokal)zeit|zeitzone"


class UnclearZone(Exception):
    pass


@cache
def _names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


@cache
def _places() -> str:
    """A pattern for the countries, and for the cities that zones are named after."""
    cities = [name.rpartition("/")[2] for name in _names() if re.match("(?!etc)[a-z]+/", name)]
    table = (files("tzdata") / "zoneinfo/iso3166.tab").read_text("utf-8").lower()
    names = cities + re.findall(r"^\w\w\t([\w ]*\w)", table, re.M)
    return "|".join([_REGIONAL, *(re.escape(name.replace("_", " ")) for name in names)])


def named(text: str) -> tzinfo | None:
    return ZoneInfo(name) if (name := _names().get(text.lower())) else None


def _points_elsewhere(text: str, words: str, is_prose: bool) -> bool:
    """As in "Korean time" or "Time (Berlin)". Prose may name a place for other reasons."""
    if _USUAL_TITLE.fullmatch(words):  # spares loading the places
        return False
    place = rf"\b(?:{_places()})\b"
    if is_prose:
        place = rf"{place} time|(?:\btimes|heure) (?:are )?(?:in |de )?{place}"
    return bool(
        re.search(f"{_SOMEONES_TIME}|{place}", words) or (_CAPITALS.search(text) and not is_prose)
    )


@lru_cache(maxsize=256)
def stated(text: str, is_prose: bool = False) -> tzinfo | None:
    """None if it states none. In prose only capitals are abbreviations, and +2 is a number."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", text).replace("\u2212", "-")
    words = spaced.lower()
    names = re.findall(r"(?<![a-z])[a-z]+/[a-z_/]+(?:[+-]\w+)*", text.lower())
    zones, says_utc = set(filter(None, map(named, names))), _UTC.search(words)
    if len(zones) == 1 and ("etc/" in words or not says_utc):
        return zones.pop()
    about_zones, short = re.search(_ABOUT_ZONES, words), set(_ABBREVIATION.findall(spaced))
    if is_prose:  # where PT is Portugal too
        short = {each for each in short if each.isupper() and (each[2:] or "time" in words)}
    hours = {
        (float(at[2]) + int(at[3] or 0) / 60) * (-1 if "-" in at[1] else 1)
        for at in _OFFSET.finditer(words)
        if at[1][1:] or ":" in at[0] or about_zones or not is_prose
    } or {_SURE[each.lower()] for each in short if each.lower() in _SURE}
    rivals = zones or len(short) > 1 or (says_utc and len(re.findall("utc|gmt", words)) > 1)
    if len(hours) == 1 and not rivals and abs(max(hours)) <= 14:
        return timezone(timedelta(hours=hours.pop()))
    vague = (about_zones and not says_utc) or _points_elsewhere(spaced, words, is_prose)
    if zones or hours or short or vague:
        raise UnclearZone(text)
    return UTC if says_utc else None


def in_cell(text: str) -> tzinfo:
    if not (zone := stated(text)):
        raise UnclearZone(text)
    return zone


def in_prose(lines: Iterable[str]) -> tzinfo | None:
    """The zone of the moment at which a file was saved says nothing of its rows."""
    found = {zone: line for line in lines if (zone := stated(_WHEN_SAVED.sub("", line), True))}
    if len(found) > 1:
        raise UnclearZone(" and ".join(found.values()))
    return next(iter(found), None)
