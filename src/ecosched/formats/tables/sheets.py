"""Rows of cells from a text table, however a spreadsheet or editor saved it."""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from ecosched.errors import InputError
from ecosched.formats.units import size

SIZE_LIMIT_BYTES = 250_000_000
LINE_LIMIT = 3_000_000
_PADDING = " \t\r\n\u00a0\u202f\ufeff\u200b\x1a\0"
_SNIFFED_BYTES = 10_000_000
_DELIMITERS = ",;\t|"
_SNIFFED_LINES = 200

Row = tuple[int, list[str]]
"""A line number and its cells."""


def _refuse_past_limit(size_bytes: int, lines: int, path: Path) -> None:
    if size_bytes > SIZE_LIMIT_BYTES or lines > LINE_LIMIT:
        raise InputError(
            f"{path} is too large: the limit is {size(SIZE_LIMIT_BYTES)} unpacked, and "
            f"{LINE_LIMIT:,} lines.",
            "Keep only the rows you need.",
        )


def _unpacked(raw: bytes, path: Path) -> bytes:
    size_bytes = 0
    with gzip.GzipFile(fileobj=io.BytesIO(raw)) as file:  # measured before any of it is kept
        while chunk := file.read(1 << 20):
            size_bytes += len(chunk)
            _refuse_past_limit(size_bytes, 0, path)
    return gzip.decompress(raw)


def _read_bytes(path: Path) -> bytes:
    try:
        _refuse_past_limit(path.stat().st_size, 0, path)
        with path.open("rb") as file:
            raw = file.read(SIZE_LIMIT_BYTES + 1)  # a pipe has no size
        _refuse_past_limit(len(raw), 0, path)
        if raw.startswith(b"\x1f\x8b"):
            raw = _unpacked(raw, path)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read {path}: {reason}.", "Give the path of a CSV file."
        ) from error
    _refuse_past_limit(len(raw), max(raw.count(b"\n"), raw.count(b"\r")), path)
    return raw


def _encoding(raw: bytes, path: Path) -> str:
    if raw.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "utf-16"
    if raw[:2].count(0) == 1 and raw[2:4].count(0) == 1:
        return "utf-16-le" if raw[0] else "utf-16-be"
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or b"\0" in raw[:1024].rstrip(b"\0"):
        raise InputError(f"{path} is not a text file.", "Save the sheet as CSV.")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(raw[:_SNIFFED_BYTES])
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def _delimiter(text: str) -> str:
    """The one that splits most lines. Commas lose ties, as they may be decimal marks."""
    lines = [re.sub(r'"[^"]*"', "", line) for line in text.splitlines()[:_SNIFFED_LINES]]
    counts = {d: sum(d in line for line in lines) for d in _DELIMITERS}
    return next(d for d in ";\t|," if counts[d] >= 0.6 * max(counts.values()))


def iter_rows(path: Path) -> Iterator[Row]:
    """The rows that hold anything, with cells trimmed."""
    raw = _read_bytes(path)
    text = io.TextIOWrapper(io.BytesIO(raw), _encoding(raw, path), errors="replace")
    delimiter = _delimiter(text.read(100_000))
    text.seek(0)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip(_PADDING) for cell in row]
            if any(cells) and not (cells[0].startswith("#") and cells[0] != "#N/A"):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num}: {error}.", "Save the sheet as CSV."
        ) from error


def read_rows(path: Path) -> list[Row]:
    return list(iter_rows(path))
