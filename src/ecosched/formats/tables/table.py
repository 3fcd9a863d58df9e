"""A table's columns as text, numbers or moments. What is assumed is noted; a doubt is refused."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, tzinfo
from itertools import chain, compress
from typing import Any

from ecosched.errors import InputError
from ecosched.formats.tables import cells, stamps, zones
from ecosched.formats.tables.cells import ANY_NUMBER, EITHER_MARK, MISSING, NUMBER, Quantity
from ecosched.formats.tables.hints import FileHints

Column = int | str
"""A position, or one of the names that the table was read with."""
Record = dict[str, Any]

SAMPLE_ROWS = 2000
_ZONE_CELL = re.compile(
    rf"(?i)[a-z]{(2,)}/[a-z]|utc|gmt|[+-]\d+:|(?=...)(?:{zones.ABBREVIATIONS})$"
)
_WHOLE = re.compile(r"[-+]?(\d+)\D*")
_ABOUT_TIMES = re.compile(r"(?i)\btimes(?:tamps)? (?:are|in) |time ?zone\W+\w")
_ISO_REMEDY = "Write times as ISO 8601, such as 2030-01-31T09:00:00Z."


@dataclass
class Table:
    where: str  # the file, for messages
    hints: FileHints
    options: str | None  # how the options behind the hints begin, such as --jobs
    typed: bool  # from a workbook or JSON
    kind: str = ""  # of the layout that matched
    header: list[str] = field(default_factory=list)  # empty if it has none
    columns: dict[str, int] = field(default_factory=dict)
    units: list[str] = field(default_factory=list)  # the row under the header, if there is one
    remarks: list[str] = field(default_factory=list)  # titles, comments and footers
    lines: list[int] = field(default_factory=list)  # of each row
    packed: list[str] = field(default_factory=list)  # each row's cells joined by NUL, for memory
    notes: list[str] = field(default_factory=list)

    def rows(self, most: int | None = None) -> Iterable[list[str]]:
        return (row.split("\0") for row in self.packed[:most])

    def _position(self, column: Column) -> int | None:
        return self.columns.get(column) if isinstance(column, str) else column

    def texts(self, column: Column, most: int | None = None) -> list[str]:
        """As typed. Empty where a row has no such cell, or the table no such column."""
        if (at := self._position(column)) is None:
            return [""] * len(self.packed[:most])
        split = (row.split("\0", at + 1) for row in self.packed[:most])
        return [row[at] if at < len(row) else "" for row in split]

    def records(self, names: Iterable[str], read: Mapping[str, Sequence[Any]]) -> Iterator[Record]:
        """Each row by name: from the columns that were `read` already, and otherwise as text."""
        columns = {name: self.texts(name) for name in names if name not in read} | dict(read)
        for row in zip(*columns.values(), strict=True):
            yield dict(zip(columns, row, strict=True))

    def title(self, column: Column) -> str:
        """With its unit, if that stands beneath it."""
        if (at := self._position(column)) is None or at >= len(self.header):
            return ""
        unit = "".join(self.units[at : at + 1]).strip("()[]")
        return f"{self.header[at]} ({unit})" if unit else self.header[at]

    def titled(self, pattern: str) -> list[int]:
        return cells.titled(self.header, pattern)

    def error(self, row: int, fault: str, remedy: str) -> InputError:
        word, line = "row" if self.typed else "line", self.lines[row % len(self.lines)]
        return InputError(f"{self.where}, {word} {line}: {fault}.", remedy)

    def note(self, lines: Sequence[int], what: str) -> None:
        if lines:
            word = ("row" if self.typed else "line") + "s" * (len(lines) > 1)
            more = f" and {len(lines) - 5:,} more" * (len(lines) > 5)
            listed = ", ".join(map(str, lines[:5]))
            self.notes.append(f"{what}: {word} {listed}{more} of {self.where}.")

    def _say(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def keep(self, wanted: Iterable[object], others: str) -> None:
        """Only the rows whose flag is true. A note says what the `others` are."""
        flags = list(wanted)
        self.note([*compress(self.lines, (not flag for flag in flags))], f"Left out ({others})")
        self.lines, self.packed = [*compress(self.lines, flags)], [*compress(self.packed, flags)]

    def _give(self, option: str, otherwise: str = _ISO_REMEDY) -> str:
        return f"Give {self.options}-{option}." if self.options else otherwise

    def _decimal_mark(self, texts: Sequence[str], quantity: Quantity, unit: float) -> str | None:
        """For numbers like 1,234, what the column's others show; failing that, the table's."""
        if self.hints.decimal:
            return "." if self.hints.decimal == "point" else ","
        if not any(map(EITHER_MARK.match, texts)):
            return None
        widths = {len(whole[1]) for whole in map(_WHOLE.fullmatch, texts) if whole}
        marks = quantity.marks_shown(set(texts), unit)
        if max(widths, default=0) > 3:  # 1234 shows that thousands have no mark
            marks |= {doubt[1] for doubt in map(EITHER_MARK.match, texts) if doubt}
        others = filter(NUMBER.fullmatch, chain(*self.rows(SAMPLE_ROWS)))
        if len(marks := marks or ANY_NUMBER.marks_shown(others)) == 1:
            return marks.pop()
        # A point is taken for decimals, unless that would make the number oddly small.
        least = math.inf if marks else max(quantity.rare_below * (unit == 1), 12 * (3 in widths))
        for row, doubt in enumerate(map(EITHER_MARK.match, texts)):
            if doubt and (doubt[1] == "," or (abs(float(doubt[0])) < least and not self.typed)):
                fault = f"the mark in {doubt[0]!r} could be for thousands or decimals"
                remedy = self._give("decimal point or comma", "Write no mark between thousands.")
                raise self.error(row, fault, remedy)
        return "."

    def _unit(self, column: Column, quantity: Quantity) -> float | None:
        """As the title, the row beneath it or a remark states it."""
        title = self.title(column)
        name = re.escape(cells.words_of(title).partition(" ")[0])
        remark = rf"(?i)\b{name}\w*(?: is| are| units?)?(?: in|:| =) ({cells.UNIT})\b"
        stated = cells.units_in(title) + re.findall(remark, "\n".join(self.remarks))
        if not (name and stated and quantity.parse) or ":" in stated[0]:  # as in hh:mm:ss
            return None
        try:
            return float(quantity.parse("1" + stated[0].replace(" ", ""), ""))
        except InputError as error:
            cause = f"{self.where}: {stated[0]!r} is not a unit for the column {title!r}."
            raise InputError(cause, f"Fix its title. {error.remedy}") from None

    def numbers(
        self,
        column: Column,
        quantity: Quantity = ANY_NUMBER,
        *,
        usual: float = 1,
        unit: float | None = None,
        texts: Sequence[str] | None = None,
        needed: bool = True,
    ) -> list[float | None]:
        """None where a cell is empty; or is damaged, in a column that is not `needed`.

        A bare number is worth `unit`; else what the file states; else `usual`. A caller that
        gives the `texts` has seen to the title.
        """
        if texts is None:
            texts, unit = self.texts(column), unit or self._unit(column, quantity)
        title = self.title(column)
        if not unit:
            any_size = replace(quantity, low=0, high=math.inf)
            for at in self.titled(f"(?:{'|'.join(cells.spellings(title))})?units?"):
                if any_size.value(f"1 {next(filter(None, self.texts(at, 100)), '?')}") > 0:
                    pairs = zip(texts, self.texts(at), strict=True)
                    texts = [f"{n} {its}".strip() if NUMBER.fullmatch(n) else n for n, its in pairs]
        mark = self._decimal_mark(texts, quantity, unit or usual)
        values = [
            None if text.lower() in MISSING else quantity.value(text, mark, unit or usual)
            for text in texts
        ]
        damaged = [row for row, value in enumerate(values) if value and math.isnan(value)]
        for row in damaged:
            if needed:
                under = f", under {title!r}" if title else ""
                fault = f"{texts[row]!r} is not {quantity.what}{under}"
                raise self.error(row, fault, quantity.remedy)
            values[row] = None
        self.note([self.lines[row] for row in damaged], f"{title!r} is damaged, and was not used")
        return values

    def _zone_cells(self, title: str) -> list[str]:
        """Each row's zone, if a column gives it. A title such as `time_utc` outranks that."""
        sure = self.titled("timezone(name)?|tz(name)?|zeitzone|(utc|gmt|tz|timezone)offset(hours)?")
        for at in [] if re.search("(?i)utc|gmt", title) else sure + self.titled("zone|offset|"):
            first = next(filter(None, self.texts(at, 100)), "")
            if first and (at in sure or _ZONE_CELL.match(first)):
                return [f"+{text}" if text[:1].isdigit() else text for text in self.texts(at)]
        return [""] * len(self.lines)

    def _zone(self, cell: str, titles: Sequence[str], row: int) -> tzinfo | None:
        """That of the row itself; else the user's; else the one that the file states."""
        chosen = self.hints.zone()
        to_the_side = filter(_ABOUT_TIMES.search, chain(self.header, *self.rows(5)))
        try:
            if cell:
                return zones.in_cell(cell)
            in_titles = filter(None, map(zones.stated, titles))
            return chosen or next(in_titles, None) or zones.in_prose([*self.remarks, *to_the_side])
        except zones.UnclearZone as said:
            if chosen:
                return chosen
            fault = f"the time zone in {str(said)[:200]!r} is not certain"
            remedy = self._give("timezone, with a name such as Europe/Berlin or an offset")
            whole = InputError(f"{self.where}: {fault}.", remedy)
            raise self.error(row, fault, remedy) if cell else whole from None

    def _is_day_first(self, texts: Sequence[str], others: Sequence[Column]) -> bool:
        if not any(map(stamps.YEAR_LAST.match, texts)):
            return True
        orders = [self.hints.dates == "day-first"]
        if not self.hints.dates:
            orders = stamps.orders([*chain(texts, *map(self.texts, others))])
        for row, text in enumerate(texts if len(orders) > 1 else []):
            if len(set(filter(None, (stamps.parse(text, each) for each in orders)))) > 1:
                fault = f"{text!r} could have the day or the month first"
                raise self.error(row, fault, self._give("dates day-first or month-first"))
        first = "day" if orders[0] else "month"
        self._say(f"Dates in {self.where} were read with the {first} first.")
        return orders[0]

    def moments(
        self,
        column: Column,
        *others: Column,
        texts: Sequence[str] | None = None,
        usual: tzinfo = UTC,
        needed: bool = True,
    ) -> list[float]:
        """Unix seconds, or 0 where a cell is empty and not `needed`.

        `others` may show the order of day and month, or the zone. Failing that, it is `usual`.
        """
        texts = self.texts(column) if texts is None else texts
        day_first, titles = self._is_day_first(texts, others), [*map(self.title, (column, *others))]
        filled = [needed or text.lower() not in MISSING for text in texts]
        found, known, beside = list[datetime](), dict[str, tzinfo](), self._zone_cells(titles[0])
        for row, text in compress(enumerate(texts), filled):
            if not ((parsed := stamps.parse(text, day_first)) and 1970 <= parsed[0].year < 3000):
                raise self.error(row, f"{text!r} is not a time", _ISO_REMEDY)
            stamp, cell = parsed[0], parsed[1] or beside[row]
            if not stamp.tzinfo and cell not in known:
                known[cell] = self._zone(cell, titles, row) or usual
            found.append(stamp if stamp.tzinfo else stamp.replace(tzinfo=known[cell]))
        if given := ", ".join(sorted(set(map(str, known.values())))):
            under = f" under {titles[0]!r}" if others and cells.units_in(titles[0]) else ""
            self._say(f"Times without an offset{under} in {self.where} were read as {given}.")
        seconds = iter(stamps.moments(found))
        return [next(seconds) if each else 0.0 for each in filled]
