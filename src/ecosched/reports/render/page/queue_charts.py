"""The charts of many jobs."""

from collections import defaultdict
from contextlib import suppress
from itertools import accumulate

from ecosched.errors import EcoschedError
from ecosched.formats import units
from ecosched.reports.figures import summary
from ecosched.reports.figures.summary import LABELS, Summary
from ecosched.reports.figures.view import JobView, moment_of
from ecosched.reports.render.page.axes import MOST_POINTS, Chart, Clock, Point, evenly, short
from ecosched.reports.sections import sources
from ecosched.scheduler.accounting.samples import Span, Trace
from ecosched.scheduler.jobs.job import Kind, State

_LANES = 16
_CURVES = 4
_LOOK_BACK_S = 4 * units.DAY_S
_LABEL_LENGTH = 20
_TREND_BARS = 60
_TIME_UNITS = ((units.HOUR_S, "h"), (units.MINUTE_S, "min"), (1.0, "s"))
_UNITS = {"duration": _TIME_UNITS, "energy": units.ENERGY_UNITS, "co2": units.MASS_UNITS}


def _label(text: str) -> str:
    text = units.spelled_out(text)
    return text if len(text) <= _LABEL_LENGTH else f"{text[: _LABEL_LENGTH - 1]}…"


def _spans(view: JobView, now: float) -> tuple[list[Span], list[Span]]:
    """When it ran, and when it is planned to."""
    job, usage, ran = view.job, view.actual, []
    if usage and usage.paused_s and view.folder:
        ran = Trace.of(view.folder.run(), 1.0, MOST_POINTS).working_spans()
    if usage and not ran:
        ran = [(usage.started_at, usage.started_at + usage.duration_s + usage.paused_s)]
    segments = job.plan.segments if job.plan and job.state != State.DONE else []
    return ran, [(max(start, now), end) for start, end in segments if end > now]


def _in_view(book: Summary) -> list[JobView]:
    """The jobs that come next, and then the latest runs."""
    ahead = [v for v in book.views if v.job.state != State.DONE and (v.actual or v.job.plan)]
    ahead = sorted((v for v in ahead if v.job.kind != Kind.SCHEDULE), key=_begins)[:_LANES]
    done = [v for v in book.ran if v.job.state == State.DONE and v.job.kind != Kind.IMPORTED]
    latest = _begins(ahead[0] if ahead else done[-1]) if ahead or done else 0
    recent = [view for view in done if _begins(view) > latest - _LOOK_BACK_S]
    return sorted([*recent, *ahead][-_LANES:], key=_begins)


def _begins(view: JobView) -> float:
    return view.actual.started_at if view.actual else view.job.planned_start or view.job.queued_at


def _curve(views: list[JobView], start: float, end: float, clock: Clock) -> list[Point]:
    """Each job keeps a user's figures only from its own submission, so they are joined."""
    points: list[Point] = []
    for view in sorted(views, key=lambda view: view.job.submitted_at):
        with suppress(EcoschedError):
            if view.folder and start < end:
                series = view.folder.grid().series(start, end)
                first, last = max(start, series.start), min(end, series.end)
                if first < last:
                    points, start = points + clock.steps(series, first, last), last
    return points


def _curve_name(view: JobView, number: int | None) -> str:
    """Numbered in the caption's order, where two grids are in one region."""
    return " ".join(map(str, filter(None, (view.job.source.region, "intensity", number))))


def _timeline(book: Summary, now: float) -> Chart | None:
    views = _in_view(book)
    spans = [_spans(view, now) for view in views]
    if not (every := [span for ran, planned in spans for span in ran + planned]):
        return None
    first, last = min(start for start, _ in every), max(end for _, end in every)
    first = max(min(first, *(view.job.queued_at for view in views)), first - _LOOK_BACK_S)
    margin_s = 0.02 * (last - first) + 0.5
    start, end, clock = first - margin_s, last + margin_s, Clock(last)
    by_grid = defaultdict(list)
    for view in views:
        by_grid[sources.grid_line(view.job.source, dated=False)].append(view)
    grids = sorted(by_grid.items(), key=lambda pair: -len(pair[1]))[:_CURVES]
    regions = {group[0].job.source.region for _, group in grids}
    lanes = [
        {
            "label": _label(f"{view.job.id} {view.job.name}"),
            "waited": [[clock(max(view.job.queued_at, start)), clock((ran + planned)[0][0])]],
            "ran": [[clock(a), clock(b)] for a, b in ran],
            "planned": [[clock(a), clock(b)] for a, b in planned],
        }
        for view, (ran, planned) in zip(views, spans, strict=True)
        if ran or planned
    ]
    some = f"The {len(lanes)} latest and next jobs. " * (len(lanes) < len(book.views))
    return {
        "kind": "timeline",
        "section": "timeline",
        "title": "The queue over the grid's intensity",
        "caption": some + "; ".join(line for line, _ in grids) + ".",
        "zone": clock.zone,
        "span": [clock(start), clock(end)],
        "now": clock(now) if start < now < end else None,
        "curves": [
            {
                "name": _curve_name(group[0], number if len(regions) < len(grids) else None),
                "points": _curve(group, start, end, clock),
            }
            for number, (_, group) in enumerate(grids, 1)
        ],
        "lanes": lanes,
    }


def _saved(book: Summary) -> Chart | None:
    views = [view for view in book.ran if view.saved_co2_g is not None]
    if len(views) < 2 or not summary.adds_up(book.views):
        return None
    grams = list(accumulate(view.saved_co2_g or 0 for view in views))
    unit_g, unit = units.unit_for(max(map(abs, grams)), units.MASS_UNITS)
    clock = Clock(moment_of(views[-1].job))
    points = [
        [clock(moment_of(v.job)), short(g / unit_g)] for v, g in zip(views, grams, strict=True)
    ]
    return {
        "kind": "cumulative",
        "section": "saved",
        "title": "CO2 saved so far",
        "caption": "Against starting each job at submission, net of pilots, pauses and transfers.",
        "zone": clock.zone,
        "unit": f"{unit} CO2",
        "points": [[points[0][0], 0], *evenly(points)],
    }


def _trend(book: Summary) -> Chart | None:
    if len(book.groups) < 2 or not book.totals["co2_g"]:
        return None
    totals = {key: summary.totals(views) for key, views in book.groups.items()}
    if book.by in summary.PERIODS:
        keys = book.periods()[-_TREND_BARS:]
    else:
        keys = sorted(totals, key=lambda key: -(totals[key]["co2_g"] or 0))[:_LANES]
    unit_g, unit = units.unit_for(max(t["co2_g"] or 0 for t in totals.values()), units.MASS_UNITS)
    return {
        "kind": "bars",
        "section": "trend",
        "title": f"CO2 by {book.by}",
        "caption": "",
        "unit": f"{unit} CO2",
        "across": "",
        "labels": [_label(key or "(none)") for key in keys],
        "series": [
            {
                "name": name,
                "values": [short((totals.get(k, {}).get(of) or 0) / unit_g) for k in keys],
            }
            for name, of in (("Emitted", "co2_g"), ("Saved", "saved_co2_g"))
        ],
    }


def _diagonal(book: Summary, key: str) -> Chart | None:
    pairs = [(view, figure) for view, figure in book.judged.get(key, ()) if figure.predicted]
    if not pairs:
        return None
    scale, unit = units.unit_for(max(figure.actual or 0 for _, figure in pairs), _UNITS[key])
    # Sorted by error, so that a sample keeps the worst at either end.
    sample = evenly(sorted(pairs, key=lambda pair: pair[1].error_pct or 0))
    some = f"{len(sample):,} of {len(pairs):,} jobs" * (len(sample) < len(pairs))
    return {
        "kind": "diagonal",
        "section": "accuracy",
        "title": f"{LABELS[key]}, predicted against actual",
        "caption": some,
        "name": LABELS[key] if key == "co2" else key,
        "unit": unit,
        "points": [
            [
                short((figure.predicted or 0) / scale),
                short((figure.actual or 0) / scale),
                _label(f"{view.job.id} {view.job.name}"),
                figure.held,
            ]
            for view, figure in sample
        ],
    }


def charts(book: Summary, now: float) -> list[Chart]:
    found = [
        _timeline(book, now),
        _saved(book),
        _trend(book),
        *(_diagonal(book, k) for k in LABELS),
    ]
    return list(filter(None, found))
