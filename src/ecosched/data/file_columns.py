"""Which columns of an intensity file hold its times and its intensities, and in what unit."""

import re

from ecosched.errors import InputError
from ecosched.formats import numbers
from ecosched.formats.tables import stamps
from ecosched.formats.tables.cells import MISSING, MOST_COLUMNS, NUMBER, Quantity, narrowed
from ecosched.formats.tables.reader import Head
from ecosched.formats.tables.sheets import Row
from ecosched.formats.tables.table import SAMPLE_ROWS, Table

_LIFE_CYCLE = r"life.?cycle|(?<![a-z])lca(?![a-z])"
_BASES = {"lifecycle": _LIFE_CYCLE, "marginal": "marginal|moer", "direct": "(?<!in)direct"}
_CARBON = r"intensi[td]|co2|co₂|carbon(?!.free)|emission|moer"
_ACTUAL, _FORECAST = "actual|observed|measured", "forecast|predict"
_MONEY = r"price|cost|[€$£]|\b(?:eur|usd|gbp|rrp|lmp)\b"
_NEVER = rf"{_MONEY}|perc|%|\b[mgk]w\b|temperat|(?:low|zero).carb|offset|^(?:year|month|day|id)$"
_NEVER += r"|(?<![a-z])version|^(?!.*co[2₂]).*(?<![a-z])(?:so[2₂]|nox|ch[4₄]|n[2₂]o)"
_DOUBTFUL = r"generat|load|demand|consum|product|energy|power|wind|solar|share|[_ (\[][mgk]w\b"
_DOUBTFUL += "|consom|erzeug|verbrauch|coal|nuclear|hydro|renew|carbon.free|frequen|volt"
_DOUBTFUL += r"|(?<![a-z])(?:hour|hr|period|interval|week)$"
_MAY_BE_CARBON = f"{_CARBON}|mix|based|factor|g/kwh"  # which clears a doubtful title
_LIKELIER = (  # to be the intensity, the first counting most
    f"{_CARBON}|[km]wh|^(?:actual|forecast|value|rating)$",
    "intensi[td]|/ ?[km]wh|per.[km]wh|^actual$|^forecast$",
    _LIFE_CYCLE,
    _ACTUAL,
    f"^(?!.*(?:{_FORECAST}))",
)
_DATED = "date|time|^from$|^to$|start"
_START = "from|start|begin|von|d[ée]but"
_END = r"(?<![a-z])(?:to|end|ending|until|he|bis|ende|de fin)(?![a-z])"
_END += r"|end(?:time|date)|(?-i:[a-z](?:End|Ending|To)(?![a-z]))"
_TIMES_END = r"time.{0,40}(?:end of (?:the |each )?(?:hour|interval|period)|(?:hour|val).ending)"
_CLOCK = re.compile(r"\d\d?:\d\d(?::\d\d)?(?:\s*[ap]m)?(?: ?[a-z]{1,4})?(?: ?[+-] ?[\d:]+)?", re.I)
_SPAN = re.compile(r"(?<![:\d])(\d\d?):(\d\d)-(\d\d?):(\d\d)$")
_UNIT_LIKE = re.compile(r"[-%]?|[\[(].*|utc.*|\S*[kmg]wh?|y{4}.*|dd.*|(?-i:[A-Z]{2,3}T)", re.I)
# In `unit_words`: a mass, an energy or a concentration that is no part of a rate that we know.
_MASS = r"\b(?:[km]g|lbs?|[km]t|tons?|shortton|oz|ounces?|ppm|(?:k?g|t)c)\b"
_MASS += r"|[(\[] ?[gt]\b|\bt\W*$|(?<=.)\bg\W*$|\b[gt] ?/"
_ENERGY = r"\b(?:[mgt]wh|[kmg]j|(?:mm)?btu|therms?)\b|(?<!per )(?<!/)\bkwh\b"
_AMOUNT = f"(?:{_MASS}|{_ENERGY})"
_ABOUT_UNITS = rf"^\W*units?\b|\bunits?\W* ?[:=]|\bin +{_AMOUNT}|(?:{_MASS}).{{0,9}}(?:/|per)"
_GRAMS_FOR_SHORT = re.compile(r"(intensi.*?)\bg\b\W*?(?:g\W*)?$")  # as in intensity_g
_UNITS = "g/kWh, kg/MWh, lb/MWh, kg/kWh or t/MWh"
_INTENSITY = Quantity(
    "an intensity",
    f"Give g/kWh from 0 to {numbers.HIGHEST_G_PER_KWH}, or leave the cell empty. If the column or "
    "its unit is the wrong one, use --intensity-column or --intensity-unit.",
    numbers.parse_intensity,
    0,
    numbers.HIGHEST_G_PER_KWH,
)


def _has(pattern: str, title: str) -> bool:
    return bool(re.search(pattern, title, re.I))


def _is_figure(text: str) -> bool:
    has_unit = text[:1].isdigit() and (text[-1] == "g" or numbers.intensity_units(text))
    return bool(has_unit or NUMBER.fullmatch(text))


def _times_in(cells: list[str], titles: list[str]) -> list[int]:
    dated = {at for at, title in enumerate(titles[:MOST_COLUMNS]) if _has(_DATED, title)}
    return [
        at
        for at, text in enumerate(cells)
        if stamps.is_time(text.partition(" - ")[0])
        or (at in dated and stamps.SERIAL.fullmatch(text))
    ]


def locate(rows: list[Row]) -> Head | None:
    """The header is the last row of titles above the first row with a time and a figure."""
    start, titles, times = 0, list[str](), list[int]()
    if rows[1:] and (rows[0][1][0], rows[1][1][0]) == ("C", "I"):  # AEMO's comment and header
        rows = rows[1:]
    for line, row in rows:
        cells = row[:MOST_COLUMNS]
        times = _times_in(cells, titles)
        figures = [text for at, text in enumerate(cells) if at not in times and _is_figure(text)]
        if times and figures:
            break
        fills_header = len(cells) == len(titles) and _has("time|date|from", " ".join(titles))
        # A gap has no figure, and a mistyped row no time.
        is_data = (times or figures) and (cells[0][:1].isdigit() or fills_header)
        is_units = titles and (all(map(_UNIT_LIKE.fullmatch, cells)) or "---" in "".join(cells))
        if not (is_data or is_units) and (sum(map(bool, cells)) > 1 or not (cells[0] or titles)):
            start, titles = line, row
        elif not (is_data or titles):
            start = line
    else:
        if not (times and titles and len(rows) > 100):  # else its figures may begin further down
            return None
    return Head(start, titles, {}, times[0])


def _named(table: Table, wanted: str, option: str) -> int:
    """By title, by number, or by a part of just one title."""
    titles, wanted = [title.casefold() for title in table.header], wanted.strip().casefold()
    width = max(len(titles), *map(len, table.rows(SAMPLE_ROWS)))
    if wanted in titles:
        return titles.index(wanted)
    if wanted.isdecimal() and len(wanted) < 9 and 1 <= int(wanted) <= width:
        return int(wanted) - 1
    if len(partly := [at for at, title in enumerate(titles) if wanted in title]) == 1:
        return partly[0]
    listed = f", or one of: {', '.join(map(repr, table.header))}" * bool(titles)
    cause = f"{option}: {wanted!r} is not one column of {table.where}."
    raise InputError(cause, f"Give a number from 1 to {width}{listed}.")


def time_columns(table: Table) -> list[int]:
    """The column of times; then that of the time of day, if it stands apart from the date."""
    row = max(table.rows(20), key=lambda row: len(_times_in(row, table.header)), default=[])
    if table.hints.time_column:
        column = _named(table, table.hints.time_column, "--intensity-time-column")
    else:
        column = narrowed(
            _times_in(row, table.header) or [0],
            lambda at: not _has("creat|updat|issued|generated|publish", table.title(at)),
            lambda at: not _has(_END, table.title(at)),
            lambda at: len(set(filter(stamps.has_zone, table.texts(at, 50)))) > 1,
            lambda at: _has("utc|gmt", table.title(at)),
        )[0]
    if any(
        re.search(r"(?i):|^\d{5}[.,]|\dt\d|[ap]m$", t) or stamps.has_zone(t)
        for t in table.texts(column, 50)
    ):
        return [column]
    clocks = [at for at, text in enumerate(row) if _CLOCK.fullmatch(text)]
    clocks = narrowed(clocks, lambda at: not _has(f"{_END}|durat", table.title(at)))
    return list(dict.fromkeys([column, *clocks, *table.titled("hour|hourending|he")]))[:2]


def _starts(texts: list[str]) -> list[str]:
    """Of spans. 10:00-11:00 is one, and no offset, if other rows are as long from other starts."""
    pairs = [_SPAN.search(text) for text in texts[:5]]
    minutes = [(60 * int(p[1]) + int(p[2]), 60 * int(p[3]) + int(p[4])) for p in pairs if p]
    are_spans = len(set(minutes)) > 1 and len({(end - at) % 1440 for at, end in minutes}) == 1
    ending = re.compile(rf"(?<=\d:\d\d){' ?- ?' if are_spans else ' - '}[\d./: -]*\d")
    return [ending.sub("", text) for text in texts] if ending.search(texts[0]) else texts


def moments(table: Table, when: list[int]) -> tuple[list[float], bool]:
    """And whether each ends its slot."""
    texts, title = table.texts(when[0]), " ".join(map(table.title, when)).strip()
    said = " ".join(text for text in table.remarks if _has(_TIMES_END, text))
    marks_ends = (bool(said) or _has(_END, title)) and not _has(_START, f"{title} {said}")
    if when[1:]:
        clocks = table.texts(when[1])
        marks_ends |= "24" in clocks and "0" not in clocks  # hours counted from 1
        clocks = [f"{clock}:00" if clock.isdecimal() else clock for clock in clocks]
        texts = [f"{day} {clock}".strip() for day, clock in zip(texts, clocks, strict=True)]
    if marks_ends:
        table.notes.append(f"Each time under {title!r} was taken for the end of its slot.")
    return table.moments(*when, texts=_starts(texts)), marks_ends


def _value_column(table: Table, when: list[int]) -> int:
    if table.hints.column:
        return _named(table, table.hints.column, "--intensity-column")
    figures: set[int] = set()
    for row in table.rows(SAMPLE_ROWS):
        fresh = {at for at, text in enumerate(row) if at not in figures and _is_figure(text)}
        figures |= fresh and fresh - {*when, *_times_in(row, table.header)}
    rates = {at for at in figures if numbers.intensity_units(table.title(at))}
    titles = {at: table.title(at) + (" g/kWh" if at in rates else "") for at in sorted(figures)}
    columns = [
        at
        for at, title in titles.items()
        if not _has(_NEVER, title) and (_has(_MAY_BE_CARBON, title) or not _has(_DOUBTFUL, title))
    ]
    for pattern in _LIKELIER:
        columns = [at for at in columns if _has(pattern, titles[at])] or columns
    if len(columns) != 1:
        choices = ", ".join(repr(table.title(at) or at + 1) for at in columns or sorted(figures))
        cause = "Cannot tell which" if columns else "No"
        raise InputError(
            f"{cause} column of {table.where} is an intensity: {choices}.",
            "Name it with --intensity-column, and its unit with --intensity-unit.",
        )
    return columns[0]


def _unit(table: Table, column: int) -> float | None:
    """The g/kWh in one of the column's units. None if it has none, or each row has its own."""
    if hint := table.hints.unit:
        if len(found := numbers.intensity_units(hint)) != 1:
            raise InputError(f"--intensity-unit: {hint!r} cannot be used.", f"Give {_UNITS}.")
        return max(found)
    title = table.title(column)
    beside = {text for at in table.titled(".*units?") for text in table.texts(at) if text}
    remarks = [text for text in table.remarks if _has(_ABOUT_UNITS, numbers.unit_words(text))]
    if numbers.intensity_units(title):
        said = [title]
    elif any(map(numbers.intensity_units, table.texts(column, 50))):
        return None
    elif beside and table.titled("units?") and all(map(numbers.intensity_units, beside)):
        return max(numbers.intensity_units(max(beside))) if len(beside) == 1 else None
    else:
        words = _GRAMS_FOR_SHORT.sub(r"\1", numbers.unit_words(title))
        is_amount = _has(_AMOUNT, words) and not _has(_MONEY, title)
        rates = list(filter(numbers.intensity_units, table.remarks))
        said = [title] if is_amount else sorted(beside) or rates or remarks
    found = {unit for text in said for unit in numbers.intensity_units(text) or [0]}
    if said and (len(found) > 1 or 0 in found):
        raise InputError(
            f"{table.where} says {' and '.join(said)[:200]!r}, which is not one mass per energy.",
            f"If the figures are in {_UNITS}, say which with --intensity-unit. If the column is "
            "the wrong one, use --intensity-column.",
        )
    return max(found, default=None)


def _with_forecasts(table: Table, column: int) -> list[str]:
    """A row with no actual figure yet takes the forecast whose title is otherwise the same."""
    texts = table.texts(column)
    twins = [re.sub(f"{_ACTUAL}|{_FORECAST}(?:ed)?", "", each.lower()) for each in table.header]
    for at, title in enumerate(table.header if _has(_ACTUAL, table.title(column)) else []):
        if _has(_FORECAST, title) and twins[at] == twins[column]:
            ahead = table.texts(at)
            rows = [row for row, text in enumerate(texts) if text.lower() in MISSING and ahead[row]]
            for row in rows:
                texts[row] = ahead[row]
            said = f"Some rows have no actual figure, so {title!r} was read there"
            table.note([table.lines[row] for row in rows], said)
    return texts


def intensities(table: Table, when: list[int]) -> tuple[list[float | None], str | None]:
    """In g/kWh; and their basis, if the file names it."""
    column = _value_column(table, when)
    title, unit = table.title(column), _unit(table, column)
    converted = f", times {unit:g} for g/kWh" if unit and unit != 1 else ""
    table.notes.insert(0, f"Intensity was read from column {title or column + 1!r}{converted}.")
    texts = table.texts(column) if table.hints.column else _with_forecasts(table, column)
    kinds = [table.texts(at, 1)[0] for at in table.titled("(emissionfactor|signal|data)type")]
    kinds += [text for text in table.remarks if _has("signal.type", text)]
    about = " ".join([title, *kinds])
    basis = next((name for name, sign in _BASES.items() if _has(sign, about)), None)
    if not unit and (basis == "marginal" or not _has(_CARBON, title)):
        hint = "WattTime's and PJM's are lb/MWh. " if basis == "marginal" else ""
        said = f"Figures with no unit were taken for g/kWh. {hint}--intensity-unit sets another."
        table.notes.append(said)
    return table.numbers(column, _INTENSITY, unit=unit, texts=texts), basis
