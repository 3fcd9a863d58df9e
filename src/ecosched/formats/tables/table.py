"""A table's columns as text, numbers or moments. What is assumed is noted; a doubt is refused."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, tzinfo
from itertools import chain, compress

from ecosched.errors import InputError
from ecosched.formats.tables import cells, stamps, zones
from ecosched.formats.tables.cells import ANY_NUMBER, MISSING, NUMBER, Quantity
from ecosched.formats.tables.hints import FileHints

Column = int | str
"""A position, or one of the names that the table was read with."""

SAMPLE_ROWS = 2000
_ZONE_CELL = re.compile(
    rf"(?i)[a-z]{(2,)}/[a-z]|utc|gmt|[+-]\d+:|(?=...)(?:{zones.ABBREVIATIONS})$"
)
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

    def title(self, column: Column) -> str:
        """With its unit, if that stands beneath it."""
        if (at := self._position(column)) is None or at >= len(self.header):
            return ""
        unit = "".join(self.units[at : at + 1]).strip("()[]")
        return f"{self.header[at]} ({unit})" if unit else self.header[at]

    def titled(self, pattern: str) -> list[int]:
        forms = enumerate(map(cells.spellings, self.header))
        return [at for at, each in forms if any(re.fullmatch(pattern, form) for form in each)]

    def error(self, row: int, fault: str, remedy: str) -> InputError:
        word, line = "row" if self.typed else "line", self.lines[row % len(self.lines)]
        return InputError(f"{self.where}, {word} {line}: {fault}.", remedy)

    def note(self, lines: Sequence[int], what: str) -> None:
        if lines:
            word = ("row" if self.typed else "line") + "s" * (len(lines) > 1)
            more = f" and {len(lines) - 5:,} more" * (len(lines) > 5)
            listed = ", ".join(map(str, lines[:5]))
            self.notes.append(f"{what}: {word} {listed}{more} of {self.where}.")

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
        digits = set(map(cells.digits_of, set(texts)))
        if not (doubts := set(filter(cells.EITHER_MARK.fullmatch, digits))):
            return None
        widths = {len(each) for each in digits if each.isdecimal()}
        largest = quantity.high if max(widths, default=0) < 4 else 0  # 1234 shows no grouping
        marks = {each[-4] for each in doubts if int(each[:-4] + each[-3:]) * unit > largest}
        marks |= cells.marks_shown(digits)
        others = (c for c in chain(*self.rows(SAMPLE_ROWS)) if c.count(".") < 2)  # not dates
        if len(marks := marks or cells.marks_shown(others)) == 1:
            return marks.pop()
        # A point is taken for decimals, unless that would make the number oddly small.
        least = math.inf if marks else max(quantity.rare_below * (unit == 1), 12 * (3 in widths))
        for row, each in enumerate(map(cells.digits_of, texts)):
            if each in doubts and ("," in each or (float(each) < least and not self.typed)):
                fault = f"the mark in {each!r} could be for thousands or decimals"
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

    def _zone_cells(self) -> list[str]:
        """Of a column that gives each row's zone, if there is one."""
        sure = self.titled("timezone(name)?|tz(name)?|zeitzone|(utc|gmt|tz|timezone)offset(hours)?")
        for at in sure + self.titled("zone|offset|"):
            first = next(filter(None, self.texts(at, 100)), "")
            if first and (at in sure or _ZONE_CELL.match(first)):
                return [f"+{text}" if text[:1].isdigit() else text for text in self.texts(at)]
        return []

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

    def _stamps(
        self, texts: Sequence[str], titles: list[str], day_first: bool, usual: tzinfo
    ) -> tuple[list[datetime], Iterable[tzinfo | None]]:
        """Up to the first that is not a time; and the zones found for those without an offset."""
        found, beside = list[datetime](), self._zone_cells()
        known: dict[tuple[str, int], tzinfo | None] = {}
        for at, text in enumerate(texts):
            if not ((parsed := stamps.parse(text, day_first)) and 1970 <= parsed[0].year < 3000):
                break
            (stamp, cell), (column, row) = parsed, divmod(at, len(self.lines))
            if not stamp.tzinfo:
                # A title that says UTC, as in `time_utc`, outranks a column of the place's zone.
                if not cell and beside and not re.search("(?i)utc|gmt", titles[column]):
                    cell = beside[row]
                if (cell, column) not in known:
                    known[cell, column] = self._zone(cell, [titles[column], *titles], row)
                stamp = stamp.replace(tzinfo=known[cell, column] or usual)
            found.append(stamp)
        return found, known.values()

    def moments(
        self, *columns: Column, texts: Sequence[str] | None = None, usual: tzinfo = UTC
    ) -> list[float]:
        """Unix seconds, a column after another. `usual` is the zone where none is stated."""
        texts = [*chain(*map(self.texts, columns))] if texts is None else texts
        titles = [*map(self.title, columns)]
        marks = {match[2] for text in texts if (match := stamps.YEAR_LAST.match(text))}
        orders = ["day", "month"] if marks else ["day"]
        orders = [self.hints.dates.partition("-")[0]] if self.hints.dates else orders
        tried = {order: self._stamps(texts, titles, order == "day", usual) for order in orders}
        whole = {order: found for order, (found, _) in tried.items() if len(found) == len(texts)}
        if not whole:
            at = max(len(found) for found, _ in tried.values())
            raise self.error(at, f"{texts[at]!r} is not a time", _ISO_REMEDY)
        if len(whole) == 2 and whole["day"] != whole["month"]:
            even = {order: found for order, found in whole.items() if stamps.is_even(found)}
            if len(even) == 1:
                whole = even
            elif marks != {"."}:  # those who write dots put the day first
                at = next(n for n, one in enumerate(whole["day"]) if one != whole["month"][n])
                fault = f"{texts[at]!r} could have the day or the month first"
                raise self.error(at, fault, self._give("dates day-first or month-first"))
        order, found = next(iter(whole.items()))
        said = [f"Dates in {self.where} were read with the {order} first."] * bool(marks)
        if given := sorted({str(zone or usual) for zone in tried[order][1]}):
            said.append(f"Times without an offset in {self.where} were read as {', '.join(given)}.")
        self.notes += [note for note in said if note not in self.notes]
        return stamps.moments(found)

    def moments_by_row(
        self, *columns: Column, empty: Callable[[str], object] = lambda text: False
    ) -> list[list[float | None]]:
        """Read together, as any may show the order of day and month. Later ones may be empty."""
        texts, count = [*chain(*map(self.texts, columns))], len(self.lines)
        later = enumerate(texts[count:], count)
        absent = {at for at, text in later if text.lower() in MISSING or empty(text)}
        filled = [texts[at % count] if at in absent else text for at, text in enumerate(texts)]
        found = self.moments(*columns, texts=filled)
        known = [None if at in absent else moment for at, moment in enumerate(found)]
        return [known[row::count] for row in range(count)]
