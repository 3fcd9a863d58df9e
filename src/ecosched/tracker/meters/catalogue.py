"""Finding a processor in the bundled tables by the name that a system reports.

Only the same part counts, since near ones differ a lot: a K, a v2 or a Pro is another chip.
"""

import csv
import os
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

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
    """The bundled entry for a brand string; None if it names no part, or one that is absent."""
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
