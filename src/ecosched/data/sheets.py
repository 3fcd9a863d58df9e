"""Rows of cells from a text table, however a spreadsheet or editor saved it."""

import csv
import gzip
import io
import re
import zlib
from pathlib import Path

from ecosched.errors import InputError
from ecosched.units import size

SIZE_LIMIT_BYTES = 100_000_000
_DELIMITERS = ",;\t|"
_SNIFFED_LINES = 200

Row = tuple[int, list[str]]
"""A line number and its cells."""


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(SIZE_LIMIT_BYTES + 1)
        if raw.startswith(b"\x1f\x8b") and len(raw) <= SIZE_LIMIT_BYTES:
            raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(SIZE_LIMIT_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read {path}: {reason}.",
            "Give a CSV file with the columns time,intensity, or a number in g/kWh.",
        ) from error
    if len(raw) > SIZE_LIMIT_BYTES:
        raise InputError(
            f"{path} holds more than {size(SIZE_LIMIT_BYTES)}.", "Keep only the rows you need."
        )
    return raw


def _decode(raw: bytes, path: Path) -> str:
    if raw.startswith((b"\xff\xfe", b"\xfe\xff")):
        return raw.decode("utf-16", errors="replace")
    if raw[:2].count(0) == 1 and raw[2:4].count(0) == 1:
        return raw.decode("utf-16-le" if raw[0] else "utf-16-be", errors="replace")
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or b"\0" in raw[:1024]:
        raise InputError(f"{path} is not a text file.", "Save the sheet as CSV.")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def _delimiter(text: str) -> str:
    """The one that splits most lines. Commas lose ties, as they may be decimal marks."""
    lines = [re.sub(r'"[^"]*"', "", line) for line in text[:100_000].splitlines()[:_SNIFFED_LINES]]
    counts = {d: sum(d in line for line in lines) for d in _DELIMITERS}
    return next(d for d in ";\t|," if counts[d] >= 0.6 * max(counts.values()))


def read_rows(path: Path) -> list[Row]:
    """The rows that hold anything, with cells trimmed."""
    text = _decode(_read_bytes(path), path).rstrip("\x1a\0")
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=_delimiter(text), skipinitialspace=True
    )
    try:
        rows = [(reader.line_num, [c.strip().strip("\ufeff\u200b") for c in row]) for row in reader]
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num}: {error}.", "Save the sheet as CSV."
        ) from error
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith("#")]
