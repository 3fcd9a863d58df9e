"""The counters that a job prints: epochs, steps and tqdm bars."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ecosched.errors import InputError

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")
_CURSOR_UP = "\x1b[A"
_LONGEST_LINE = 1000
_COUNT = r"(\d{1,3}(?:,\d{3})+|\d{1,12})"
_GAP = r"""['"]?[\s:=#\[(]*"""
_OF_TOTAL = rf"(?:\s*(?:/|out of|of)\s*{_COUNT})?"
_EPOCH = re.compile(rf"(?<![\w-])epoch{_GAP}{_COUNT}(\.\d+)?{_OF_TOTAL}", re.I)
_STEP_WORDS = "(?:global[ _])?step|iter|iteration|batch|round|episode|tree|generation"
_STEP = re.compile(rf"(?<![\w/-])(?:{_STEP_WORDS}){_GAP}{_COUNT}{_OF_TOTAL}", re.I)
_BRACKETED = re.compile(rf"(?:^|\[)\s*{_COUNT}\s*/\s*{_COUNT}(?![\d/])")
_BOOSTING_ROUND = re.compile(rf"^\[{_COUNT}\]()\s+\S.*:\s?-?\d")  # XGBoost and LightGBM
_BAR = re.compile(r"(.*?)\s*\d+%\|[^|]*\|\s*(\d+(?:\.\d+)?[kMG]?)/(\d+(?:\.\d+)?[kMG]?)\s*\[(.*)")
_SIDE_WORK = re.compile(
    r"load|map\b|filter|tokeni[sz]|process|prepar|extract|fetch|generating|scan|cach|read|"
    r"eval|valid|\bval\b|test|sanity|sav|writ|shard|executing",
    re.I,
)
_SERIES = re.compile(rf"\b(fold|trial|seed|stage|phase){_GAP}{_COUNT}\s*(?:/|of)\s*{_COUNT}", re.I)
_MEDIA_TIME = re.compile(r"^\s*(Duration: |(?:frame|size)=.{0,80}? time=)(\d+:\d\d:\d\d\.\d+)")
_MEDIA_LIMIT = re.compile(r"(?: -t | -to |duration=)(\d+(?::\d+)*(?:\.\d+)?)")
_SCALE = {"k": 1e3, "M": 1e6, "G": 1e9}


@dataclass(frozen=True)
class Count:
    done: float
    total: float | None


@dataclass(frozen=True)
class Line:
    epoch: Count | None = None
    step: Count | None = None
    label: str = ""  # tells one step counter from another
    is_bar: bool = False
    nested: bool = False  # drawn beneath another bar
    has_results: bool = False  # a loss or the like, so the epoch it names has run
    series: Count | None = None  # of whole trainings, as in "Fold 2/5"; `label` then names them


def _number(text: str) -> float:
    if text[-1] in _SCALE:
        return float(text[:-1]) * _SCALE[text[-1]]
    return float(text.replace(",", ""))


def _count(done: str, total: str | None) -> Count:
    count = Count(_number(done), _number(total) if total else None)
    return count if count.total and count.done <= count.total else Count(count.done, None)


def without_escapes(text: str) -> str:
    return _ESCAPES.sub("", text)


def parse_line(text: str) -> Line | None:
    nested = text.endswith(_CURSOR_UP)
    text = without_escapes(text[:_LONGEST_LINE]).strip()
    if "%|" in text and (bar := _BAR.match(text)):
        return _parse_bar(bar[1].rstrip(": "), _count(bar[2], bar[3]), bar[4], nested)
    epoch, rest = None, text
    if match := _EPOCH.search(text):
        epoch = _count(match[1] + (match[2] or ""), match[3])
        rest = text[: match.start()] + text[match.end() :]
    step = None
    if not _SIDE_WORK.search(re.split(r"\d", text, maxsplit=1)[0]) and (
        match := _STEP.search(rest) or _BRACKETED.search(rest) or _BOOSTING_ROUND.match(rest)
    ):
        step = _count(match[1], match[2])
    series = _SERIES.search(text)
    if series and not (epoch or step):
        return Line(label=series[1].lower(), series=_count(series[2], series[3]))
    if not epoch and not step:
        return None
    has_results = bool(re.search(r"(?<![\d:])\d+\.\d|loss|done|finish|complete|took", rest, re.I))
    if series and not step:
        outer = _count(series[2], series[3])
        return Line(epoch, label=series[1].lower(), has_results=has_results, series=outer)
    return Line(epoch, step, has_results=has_results)


class MediaClock:
    """FFmpeg prints how far into its input it is, and how long that is."""

    def __init__(self) -> None:
        self.total_s: float | None = None

    def read(self, text: str, argv: Sequence[str]) -> Line | None:
        if not (match := _MEDIA_TIME.search(text)):
            return None
        seconds = _clock_s(match[2])
        if match[1].startswith("Duration"):
            self.total_s = self.total_s or seconds
            return None
        limits = map(_clock_s, _MEDIA_LIMIT.findall(" ".join(argv)))
        self.total_s = min(filter(None, [self.total_s, *limits]), default=None)
        return Line(step=Count(seconds, self.total_s), label="media")


def _clock_s(text: str) -> float:
    return sum(float(part) * 60**place for place, part in enumerate(text.split(":")[::-1]))


def _parse_bar(label: str, count: Count, tail: str, nested: bool) -> Line | None:
    first_word = label.lower().split(" ")[0]
    shows_metrics = re.search("loss|acc", label, re.I) and not _SIDE_WORK.match(first_word)
    if re.search(r"B/s|s/\w*B\b", tail) or (_SIDE_WORK.search(label) and not shows_metrics):
        return None
    named = _EPOCH.search(label)
    if ("epoch" in label.lower() and not named) or re.search(r"epochs?/s|s/epoch", tail):
        return Line(epoch=count, is_bar=True)
    epoch = _count(named[1], named[3]) if named else None
    return Line(epoch, count, re.sub(r"[^a-z]", "", first_word), is_bar=True, nested=nested)


def compile_pattern(pattern: str) -> re.Pattern[str]:
    remedy = r"Put the count, and the total if it is printed, in groups: 'tree (\d+) of (\d+)'"
    try:
        compiled = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"--progress: {pattern} is not a regular expression: {error}.", remedy
        ) from None
    if "done" not in compiled.groupindex and (compiled.groupindex or compiled.groups not in (1, 2)):
        raise InputError(
            f"--progress: {pattern} needs one or two groups, or one named done.", remedy
        )
    return compiled


def pattern_parser(pattern: str, counts_epochs: bool) -> Callable[[str], Line | None]:
    """A parser for the user's own pattern, which counts finished work."""
    compiled = compile_pattern(pattern)

    def parse(text: str) -> Line | None:
        match = compiled.search(without_escapes(text[:_LONGEST_LINE]))
        if not match:
            return None
        named = match.groupdict()
        done, total = (named["done"], named.get("total")) if named else (*match.groups(), None)[:2]
        if not all(
            re.fullmatch(r"\d[\d,]{0,20}(\.\d+)?[kMG]?", x or "") for x in (done, total or "0")
        ):
            return None
        count = _count(done or "", total)
        if counts_epochs or "epoch" in pattern.lower():
            return Line(epoch=count, is_bar=True)
        return Line(step=count)

    return parse
