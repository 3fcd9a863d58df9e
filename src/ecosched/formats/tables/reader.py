"""Finding the table in a file. Every row is kept, set aside with a note, or refused."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice
from pathlib import Path
from typing import Literal, NamedTuple

from ecosched.errors import InputError
from ecosched.formats.tables.cells import NUMBER, spellings, titled
from ecosched.formats.tables.hints import FileHints
from ecosched.formats.tables.sheets import Row, sheets_of
from ecosched.formats.tables.stamps import is_time
from ecosched.formats.tables.table import Table

_FIRST_ROWS = 200
_MOST_REMARKS = 500
_OUT_OF_PLACE = "Rows with cells out of place were read as far as they can be trusted"
_RULE = re.compile(r"[-+:= ]*---[-+:= ]*+|```\w*")
_UNIT_CELL = re.compile(r"-?|[(\[][a-zA-Z%/]+[)\]]")
_TOTAL = re.compile(r"(?:grand |sub)?totals?:?", re.I)
_SUMMARY = re.compile(
    r"(?i)(?:grand |sub)?(?:totals?|sum|average|mean|min|max|median|count|end of)\b"
)

Fit = Callable[[Row, Table], list[str]]
"""Gives a row back: as it is, with its cells put in place, or empty if that cannot be done."""


class Head(NamedTuple):
    line: int  # the table's rows come after it
    titles: list[str]
    columns: dict[str, int]
    key: int | None  # the column by which data is told from prose; None if any text is data
    kind: str = ""
    fit: Fit | None = None


Locate = Callable[[list[Row]], Head | None]


@dataclass(frozen=True)
class Layout:
    """Columns by name. Each has a pattern for its title, in lower case and without punctuation.

    A unit or a zone after a title does not count, so `lead` is found in `lead_h` and `Lead (h)`.
    """

    titles: Mapping[str, str]
    needed: Sequence[str]  # the first holds a time or a number in every row
    remedy: str  # says what the file should look like
    kind: str = ""
    fit: Fit | None = None

    def __call__(self, rows: list[Row]) -> Head | None:
        for line, titles in rows:
            found = {name: titled(titles, pattern) for name, pattern in self.titles.items()}
            absent = [name for name in self.needed if not found[name]]
            if len(absent) == 1 and len(self.needed) > 2:
                raise InputError(f"line {line} has no column {absent[0]}.", self.remedy)
            if absent:
                continue
            if twice := [name for name, positions in found.items() if positions[1:]]:
                raise InputError(f"line {line} has two columns for {twice[0]}.", "Keep only one.")
            columns = {name: positions[0] for name, positions in found.items() if positions}
            return Head(line, titles, columns, columns[self.needed[0]], self.kind, self.fit)
        return None


def as_written(*names: str) -> dict[str, str]:
    """The titles of a layout whose columns go by the names that the file gives them."""
    return {name: "|".join(spellings(name)) for name in names}


def _is_comment(cells: list[str]) -> bool:
    return cells[0][:1] == "#" and not re.fullmatch(r"#N/A|#[A-Z/0]+[!?]", cells[0])


def _role(line: int, cells: list[str], head: Head) -> Literal["data", "remark", "words"]:
    """A remark is a title, comment, rule, total or repeated header. Other words may be units."""
    if line <= head.line or cells == head.titles or _RULE.fullmatch("".join(cells)):
        return "remark"
    if head.key is None:
        is_prose = cells[0][1:2] == " " or len(cells) < len(head.titles)
        return "remark" if _is_comment(cells) and is_prose else "data"
    key = "".join(cells[head.key : head.key + 1])
    if _is_comment(cells) or (_TOTAL.fullmatch(cells[0]) and not is_time(key)):
        return "remark"
    if key[:1].isdigit() or is_time(key):
        return "data"
    figures = [cell for cell in cells if cell[:1].isdigit()]
    if figures and any(map(_SUMMARY.match, cells)):
        return "remark"
    return "data" if figures[1:] or any(map(NUMBER.fullmatch, figures)) else "words"


def _fitted(line: int, cells: list[str], head: Head, table: Table) -> tuple[list[str], str]:
    """The row, empty if it is left out; and what a note must say of it."""
    if head.fit:
        if (fitted := head.fit((line, cells), table)) is cells:
            return cells, ""
        return fitted, _OUT_OF_PLACE if fitted else "Left out (cut short or out of place)"
    extra = cells[len(head.titles) :] if head.titles else []
    if not (any(extra) or any(head.titles[len(cells) :])):
        return cells, ""
    if head.key is None or any(map(NUMBER.fullmatch, extra)):
        raise InputError(
            f"line {line} has {'more' if extra else 'fewer'} cells than the header.",
            "Give one cell for each column. Put quotes around any that holds the separator.",
        )
    return cells, "Text past the last column was not used" if extra else "Some rows end early"


def _fill(table: Table, head: Head, rows: Iterator[Row], locate: Locate) -> Head | None:
    """Up to the end, or to the header of another table that was joined on."""
    noted: dict[str, list[int]] = defaultdict(list)
    following, wide = None, list[Row]()

    def add(line: int, cells: list[str]) -> None:
        cells, note = _fitted(line, cells, head, table)
        if note:
            noted[note].append(line)
        if cells:
            table.lines.append(line)
            table.packed.append("\0".join(cells))

    def set_aside(line: int, cells: list[str]) -> None:
        noted["Left out (titles, comments or totals)"].append(line)
        if len(table.remarks) < _MOST_REMARKS:
            table.remarks.append(" ".join(cells).strip()[:1000])

    for line, cells in (row for row in rows if row[1] is not head.titles):
        if (role := _role(line, cells, head)) == "data":
            # Words that fill a row among the data are a damaged row, and reading it will say so.
            for row in [*wide, (line, cells)]:
                add(*row)
            wide = []
        elif role == "words" and (following := locate([(line, cells)])):
            break
        elif role == "words" and cells[1:] and not (table.lines or table.units):
            table.units = cells
        elif role == "words" and sum(map(bool, cells)) >= max(2, sum(map(bool, head.titles))):
            wide.append((line, cells))
        else:
            set_aside(line, cells)
    for row in wide:
        set_aside(*row)
    for note, lines in noted.items():
        table.note(sorted(lines), note)
    return following


def find_tables(
    path: Path, locate: Locate, hints: FileHints | None = None, options: str | None = None
) -> list[Table]:
    """Those of the first sheet that has any. Files that were joined have several."""
    tables: list[Table] = []
    for sheet in (sheets := sheets_of(path)):
        rows: Iterator[Row] = (row for row in sheet.rows if any(row[1]))
        try:
            first = list(islice(rows, _FIRST_ROWS))
            head = locate([row for row in first if row[1][0] == "#" or not _is_comment(row[1])])
            rows = chain(first, rows)
            while head:
                table = Table(path.name, hints or FileHints(), options, bool(sheet.name), head.kind)
                table.header, table.columns = head.titles, head.columns
                table.remarks += sheet.about[:_MOST_REMARKS]
                tables.append(table)
                head = _fill(table, head, rows, locate)
        except InputError as error:
            raise InputError(f"{path.name}, {error.cause}", error.remedy) from None
        if tables:
            if unread := ", ".join(each.name for each in sheets[:10] if each.name != sheet.name):
                said = f"Of {path.name}, the {sheet.name} was read, and not: {unread}."
                tables[0].notes.insert(0, said)
            break
    return tables


def only(tables: list[Table], absent: str, remedy: str) -> Table:
    if not tables:
        raise InputError(absent, remedy)
    if tables[1:]:
        raise InputError(f"{tables[0].where} has several headers.", "Keep one table in it.")
    return tables[0]


def read_table(
    path: Path, layout: Layout, hints: FileHints | None = None, options: str | None = None
) -> Table:
    """`options` is how the options behind `hints` begin, such as `--jobs`, if there are any."""
    absent = f"{path.name} has no header that names {', '.join(layout.needed)}."
    return only(find_tables(path, layout, hints, options), absent, layout.remedy)


def read_records(path: Path, names: Collection[str]) -> tuple[list[dict[str, str]], list[str]]:
    """Each row's cells by title, as typed; and notes. The header has some of `names`."""
    folded = {re.sub(r"[\W_]", "", name).lower(): name for name in names}

    def name_of(title: str) -> str:
        return title if title in names else folded.get(re.sub(r"[\W_]", "", title).lower(), title)

    def locate(rows: list[Row]) -> Head | None:
        counts = [sum(name_of(cell) in names for cell in cells) for _, cells in rows]
        return Head(*rows[counts.index(max(counts))], {}, None) if any(counts) else None

    remedy = "Its first row names the parameters, and each row after it gives their values."
    absent = f"{path.name} has no header that names {', '.join(names)}."
    table = only(find_tables(path, locate), absent, remedy)
    titles = [*map(name_of, table.header)]
    for at, title in enumerate(titles):
        if titles.index(title) < at if title else any(table.texts(at)):
            fault = f"two columns for {title}" if title else f"no title for column {at + 1}"
            raise InputError(f"{path.name} has {fault}.", remedy)
    if all(_UNIT_CELL.fullmatch(cell) for row in table.rows(1) for cell in row):
        table.keep(range(len(table.lines)), "a row of units")
    commas = (any(re.fullmatch(r"-?\d+,\d+", cell) for cell in row) for row in table.rows())
    table.note([*compress(table.lines, commas)], "Numbers with a comma were kept as typed")
    *firsts, last = table.texts(0) or [""]
    if firsts and _TOTAL.fullmatch(last) and all(map(NUMBER.fullmatch, firsts)):
        table.keep([*firsts, False], "a total")
    pairs = (zip(titles, cells, strict=False) for cells in table.rows())
    return [{title: cell for title, cell in row if title} for row in pairs], table.notes
