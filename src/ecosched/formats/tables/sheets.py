"""From a file to rows of cells: delimited or fixed-width text, a workbook, or JSON records."""

import csv
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from datetime import timedelta
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from ecosched.errors import InputError
from ecosched.formats.units import size

SIZE_LIMIT_BYTES = 250_000_000
WORKBOOK_LIMIT_BYTES = 100_000_000  # its library holds a whole sheet, as JSON's holds every record
JSON_LIMIT_BYTES = 25_000_000
LINE_LIMIT = 3_000_000
LONGEST_LINE = 1_000_000
CELL_LIMIT = 10_000_000  # in a workbook or JSON, empty ones included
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
    about: tuple[str, ...] = ()  # what JSON says beside its records


def _refuse_past(limit: int, amount: int, path: Path, what: str = "") -> None:
    if amount > limit:
        stated = f"{limit:,} {what}" if what else f"{size(limit)} unpacked"
        raise InputError(
            f"{path} is too large: the limit for this kind of file is {stated}.",
            "Keep only the rows and columns you need, as CSV.",
        )


def _bytes(path: Path) -> bytes:
    _refuse_past(SIZE_LIMIT_BYTES, path.stat().st_size, path)
    kept = io.BytesIO()
    with path.open("rb") as file:
        source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        while chunk := source.read(1 << 20):
            _refuse_past(SIZE_LIMIT_BYTES, kept.tell() + kept.write(chunk), path)
    return kept.getvalue()


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in _LINE.finditer(text))


def _swallows_a_row(lines: list[str], width: int, delimiter: str) -> bool:
    """Two stray quotes are valid CSV, in which all that lies between them is one cell."""
    alike = (line for line in lines if line[:1].isdigit() == lines[0][:1].isdigit())
    return sum(line.count(delimiter) >= max(1, width - 1) for line in alike) > 1


def _delimited(text: str, delimiter: str) -> Iterator[Row]:
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for line in chain(_lines(text), ["\0"]):  # an open quote takes this in
            taken.append(line)
            yield line

    reader, first = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            if taken == ["\0"]:
                return
            if taken[1:] and (taken[-1] == "\0" or _swallows_a_row(taken, len(cells), delimiter)):
                break
            yield first, [cell.strip(_PADDING) for cell in cells]
            first += len(taken)
            taken.clear()
    except csv.Error:
        if not taken[1:]:
            cause = f"line {first} has a cell of over {csv.field_size_limit():,} characters."
            raise InputError(cause, "Shorten it.") from None
    raise InputError(
        f"line {first}: a quote opens here and is not closed, so it hides later rows.",
        "Close the quote, or remove it.",
    )


def _fixed_width(text: str, rule: str) -> Iterator[Row]:
    starts = [0, *(dashes.start() for dashes in re.finditer("-+", rule))][2:]
    spans = list(zip([0, *starts], [*starts, None], strict=True))
    for number, line in enumerate(_lines(text), 1):
        yield number, [line[start:end].strip(_PADDING) for start, end in spans]


def _text_sheets(text: str, path: Path) -> list[Sheet]:
    """One for each likely way to split the lines. Commas lose ties: they may be decimal marks."""
    _refuse_past(LINE_LIMIT, max(text.count("\n"), text.count("\r")), path, "lines")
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
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, float) and value.is_integer():
        return f"{value:.0f}"
    return "" if value is None else str(value).replace("\0", "").strip(_PADDING)


def _workbook_sheets(raw: bytes, path: Path) -> Iterator[Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook

    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        _refuse_past(WORKBOOK_LIMIT_BYTES, sum(part.file_size for part in archive.filelist), path)
        for part in archive.filelist:  # one stray cell far away costs memory for all before it
            if end := re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"', archive.read(part)):
                width = sum((letter - 64) * 26**n for n, letter in enumerate(end[1][::-1]))
                _refuse_past(CELL_LIMIT, width * int(end[2]), path, "cells")
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(raw))
        for name in book.sheet_names:
            if (sheet := book.get_sheet_by_name(name)).end:
                rows = ([*map(_as_text, cells)] for cells in sheet.iter_rows())
                yield Sheet(enumerate(rows, 1), f"sheet {name!r}")
    except CalamineError as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}.", _SAVE_AGAIN) from error


class _Digits(str):
    """A number in JSON, as it was typed."""

    __repr__ = str.__str__


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flat(inner, f"{name} {key}".strip())
    else:
        yield name, value


def _json_sheets(text: str, path: Path) -> Iterator[Sheet]:
    """Each list of records, longest first; then lists side by side, as columns."""
    _refuse_past(JSON_LIMIT_BYTES, len(text), path)
    parts = dict(_flat(json.loads(text, parse_float=_Digits, parse_int=_Digits)))
    lists = {name: part for name, part in parts.items() if isinstance(part, list) and part}
    about = tuple(f"{name}: {part}" for name, part in parts.items() if isinstance(part, str))
    longest = max(map(len, lists.values()), default=0)
    for name, items in sorted(lists.items(), key=lambda pair: -len(pair[1])):
        if all(isinstance(item, dict) for item in items):
            titles = list({title: None for item in items for title, _ in _flat(item)})
            _refuse_past(CELL_LIMIT, len(titles) * len(items), path, "cells")
            table: Any = chain([titles], (map(dict(_flat(item)).get, titles) for item in items))
        elif all(isinstance(item, list) for item in items):
            table = items
        elif len(items) == longest:
            columns = {title: cells for title, cells in lists.items() if len(cells) == longest}
            table, longest = chain([columns], zip(*columns.values(), strict=True)), 0
        else:
            continue
        rows = ([*map(_as_text, cells)] for cells in table)
        yield Sheet(enumerate(rows), f"list {name!r}", about)


def sheets_of(path: Path) -> list[Sheet]:
    """Whatever in the file may be a table."""
    from bs4.dammit import UnicodeDammit

    try:
        raw = _bytes(path)
        if raw.startswith(b"PK") and zipfile.is_zipfile(io.BytesIO(raw)):
            return list(_workbook_sheets(raw, path))
        if raw.startswith((b"\xd0\xcf\x11\xe0", b"PK\x03\x04", b"%PDF", b"PAR1", b"\x89")):
            raise InputError(f"{path} is not a text file, nor a whole workbook.", _SAVE_AGAIN)
        decoded = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup
        text = (decoded or "").replace("\0", "")
        return list(_json_sheets(text, path)) if _JSON.match(text) else _text_sheets(text, path)
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        remedy = "Give the path of a whole CSV, .xlsx, .ods or JSON file."
        raise InputError(f"Cannot read {path}: {reason}.", remedy) from error
