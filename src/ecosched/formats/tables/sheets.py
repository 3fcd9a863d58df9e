"""From a file to rows of cells: delimited or fixed-width text, a workbook, or JSON records."""

import csv
import gzip
import io
import json
import re
import subprocess
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from ecosched.errors import InputError
from ecosched.formats.units import size

SIZE_LIMIT_BYTES = 250_000_000
WORKBOOK_LIMIT_BYTES = 100_000_000  # its library holds a whole sheet, as JSON's holds every record
JSON_LIMIT_BYTES = 25_000_000
LINE_LIMIT = 3_000_000
LONGEST_LINE = 100_000
CELL_LIMIT = 5_000_000  # in a workbook or JSON, empty ones included
_PADDING = " \t\r\n\u00a0\u202f\ufeff\u200b\x1a"
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n|\Z)")
_RULE = re.compile(r" *-{2,}(?: +-{2,})+\s*")
_JSON = re.compile(r'\s*(?:\{\s*"|\[\s*[\[{])')
_SAVE_AGAIN = "Save it as CSV, .xlsx, .ods or JSON."

Row = tuple[int, list[str]]
"""The number of a line or record, and its cells."""


class Sheet(NamedTuple):
    rows: Iterator[Row]
    name: str = ""  # in a workbook or JSON, whose numbers have a decimal point
    about: tuple[str, ...] = ()  # what the file says outside these rows


def _refuse_past(limit: int, amount: int, path: Path, what: str = "") -> None:
    if amount > limit:
        stated = f"{limit:,} {what}" if what else f"{size(limit)} unpacked"
        raise InputError(
            f"{path} is too large: the limit for this kind of file is {stated}.",
            "Keep only the rows and columns you need, as CSV.",
        )


def _bytes(path: Path) -> bytes:
    _refuse_past(SIZE_LIMIT_BYTES, path.stat().st_size, path)
    kept, lines = io.BytesIO(), 0
    with path.open("rb") as file:
        source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        while chunk := source.read(1 << 20):
            _refuse_past(SIZE_LIMIT_BYTES, kept.tell() + kept.write(chunk), path)
            breaks = max(chunk.count(b"\n"), chunk.count(b"\r"))
            _refuse_past(LINE_LIMIT, lines := lines + breaks, path, "lines")
            if not breaks and kept.tell() > JSON_LIMIT_BYTES:
                _refuse_past(LONGEST_LINE, len(chunk), path, "characters in a line")
    return kept.getvalue()


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in _LINE.finditer(text))


def _swallows_a_row(lines: list[str], width: int, delimiter: str) -> bool:
    """Two stray quotes are valid CSV, in which all that lies between them is one cell."""

    def shape(line: str) -> tuple[bool, bool]:
        return (first := line.lstrip('"')[:1]).isdigit(), first.isalpha()

    alike = (line for line in lines if shape(line) == shape(lines[0]))
    return sum(line.count(delimiter) >= max(1, width - 1) for line in alike) > 1


def _delimited(text: str, delimiter: str) -> Iterator[Row]:
    taken: list[str] = []  # the lines of one row

    def lines() -> Iterator[str]:
        length = 0
        for line in _lines(text):
            if (length := length * bool(taken) + len(line)) > LONGEST_LINE:
                break
            taken.append(line)
            yield line
        taken.append("\0")  # only an open quote makes a row of this

    first = 1
    for cells in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True):
        if taken[1:] and (taken[-1] == "\0" or _swallows_a_row(taken, len(cells), delimiter)):
            cause = f"line {first}: a quote opens here and is not closed, so it hides later rows."
            raise InputError(cause, "Close or remove it. If the cell is right, use .xlsx or JSON.")
        yield first, [cell.strip(_PADDING) for cell in cells]
        first += len(taken)
        taken.clear()


def _fixed_width(text: str, rule: str) -> Iterator[Row]:
    starts = [0, *(dashes.start() for dashes in re.finditer("-+", rule))][2:]
    spans = list(zip([0, *starts], [*starts, None], strict=True))
    for number, line in enumerate(_lines(text), 1):
        raw = line.encode()  # sacct pads by bytes
        if any(raw[start - 1 : start].strip() for start in starts):
            yield number, [line.strip(_PADDING)]  # it runs across the columns
        else:
            yield number, [raw[start:end].decode().strip(_PADDING) for start, end in spans]


def _text_sheets(text: str, path: Path) -> list[Sheet]:
    """One for each likely way to split the lines. Commas lose ties: they may be decimal marks."""
    longest = max(line.end() - line.start() for line in _LINE.finditer(text))
    _refuse_past(LONGEST_LINE, longest, path, "characters in a line")
    lines = [re.sub(r'"[^"]*"', "", line) for line in islice(_lines(text), 200)]
    counts = {delimiter: sum(delimiter in line for line in lines) for delimiter in ";\t|,"}
    likely = [each for each, count in counts.items() if count >= 0.6 * max(counts.values())]
    others = [each for each, count in counts.items() if count and each not in likely]
    ruled = [_fixed_width(text, line) for line in lines[:20] if _RULE.fullmatch(line)][:1]
    return [*map(Sheet, ruled + [_delimited(text, each) for each in likely + others])]


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return f"{value:.0f}"
    return "" if value is None else str(value).replace("\0", "").strip(_PADDING)


def _numbered(rows: Iterable[Iterable[object]], first: int) -> Iterator[Row]:
    return enumerate(([*map(_as_text, cells)] for cells in rows), first)


def _workbook_sheets(raw: bytes, path: Path) -> Iterator[Sheet]:
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        _refuse_past(WORKBOOK_LIMIT_BYTES, sum(part.file_size for part in archive.filelist), path)
    command = [sys.executable, "-P", str(Path(__file__).with_name("workbook.py")), str(CELL_LIMIT)]
    done = subprocess.run(command, input=raw, capture_output=True, check=False)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if done.returncode < 0 or re.search("MemoryError|limit exceeded", reason):
            _refuse_past(CELL_LIMIT, sys.maxsize, path, "cells, up to the furthest that is filled")
        raise InputError(f"Cannot read {path} as a workbook: {reason}.", _SAVE_AGAIN)
    _refuse_past(WORKBOOK_LIMIT_BYTES, len(done.stdout), path)
    sheets, about = json.loads(done.stdout), []
    for rows in sheets.values():  # one with hardly a figure is about the others
        lines = [" ".join(map(_as_text, cells)) for cells in rows[:50] if any(cells)]
        about += lines * (sum(bool(re.search(r"(^| )\d", line)) for line in lines) < len(lines) / 2)
    for name, rows in sheets.items():
        yield Sheet(_numbered(rows, 1), f"sheet {name!r}", (name, *about))


class _Digits(str):
    """A number in JSON, as it was typed."""

    __repr__ = str.__str__


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flat(inner, f"{name} {key}".strip())
    else:
        yield name, value


def _records(items: list[Any], path: Path) -> Iterable[Iterable[object]]:
    titles = list({title: None for item in items for title, _ in _flat(item)})
    _refuse_past(CELL_LIMIT, len(titles) * len(items), path, "cells")
    return chain([titles], (map(dict(_flat(item)).get, titles) for item in items))


def _json_sheets(text: str, path: Path) -> Iterator[Sheet]:
    """Each list of records or of rows, the longest first; then the longest lists as columns."""
    _refuse_past(JSON_LIMIT_BYTES, len(text), path)
    parts = dict(_flat(json.loads(text, parse_float=_Digits, parse_int=_Digits)))
    about = tuple(f"{name}: {part}" for name, part in parts.items() if isinstance(part, str))
    lists = [(name, part) for name, part in parts.items() if isinstance(part, list) and part]
    lists.sort(key=lambda pair: -len(pair[1]))
    for name, items in lists:
        if all(isinstance(item, list) for item in items):
            yield Sheet(_numbered(items, 1), f"list {name!r}", about)
        elif any(isinstance(item, dict) for item in items):
            yield Sheet(_numbered(_records(items, path), 0), f"list {name!r}", about)
        elif name == lists[0][0]:
            columns = ([title, *cells] for title, cells in lists if len(cells) == len(items))
            yield Sheet(_numbered(zip(*columns, strict=True), 0), "table of columns", about)


def sheets_of(path: Path) -> list[Sheet]:
    """Whatever in the file may be a table."""
    from bs4.dammit import UnicodeDammit

    try:
        raw = _bytes(path)
        if raw.startswith(b"PK") and zipfile.is_zipfile(io.BytesIO(raw)):
            return list(_workbook_sheets(raw, path))
        if raw.startswith((b"\xd0\xcf\x11\xe0", b"PK\x03\x04", b"%PDF", b"PAR1", b"\x89")):
            raise InputError(f"{path} is not a text file, nor a whole workbook.", _SAVE_AGAIN)
        if not raw[:9].strip(b"\xef\xbb\xbf\xff\xfe"):
            return []
        decoded = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup
        text = (decoded or "").replace("\0", "")
        if _JSON.match(text) or (path.suffix.lower() == ".json" and "{" in text):
            return list(_json_sheets(text, path))
        return _text_sheets(text, path)
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        remedy = "Give the path of a whole CSV, .xlsx, .ods or JSON file."
        raise InputError(f"Cannot read {path}: {reason}.", remedy) from error
