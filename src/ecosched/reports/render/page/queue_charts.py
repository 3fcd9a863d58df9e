"""The charts of many jobs."""

from collections.abc import Callable
from itertools import accumulate

from ecosched.formats import units
from ecosched.formats.units import counted
from ecosched.reports.figures import summary
from ecosched.reports.figures.summary import LABELS, Summary
from ecosched.reports.figures.view import JobView, moment_of
from ecosched.reports.render.page import timeline
from ecosched.reports.render.page.axes import Chart, Clock, evenly, short
from ecosched.reports.sections import many_jobs, sweeps
from ecosched.reports.sections.wording import percent, shown

_LARGEST = 6
_GROUP_BARS = 20
_TIP_LENGTH = 60
_TREND_BARS = 60
_TIME_UNITS = ((units.HOUR_S, "h"), (units.MINUTE_S, "min"), (1.0, "s"))
_UNITS = {"duration": _TIME_UNITS, "energy": units.ENERGY_UNITS, "co2": units.MASS_UNITS}


def _by_size(book: Summary) -> Chart | None:
    """The largest emitters; or the largest users of energy, where CO2 has no total."""
    as_text: Callable[[float], str]
    key, as_text, title = "co2_g", units.mass, "The largest emitters"
    if not book.totals[key]:
        key, as_text, title = "energy_kwh", units.energy, "The largest users of energy"
    groups = [[view] for view in book.ran] if sweeps.is_one(book.views) else sweeps.folded(book.ran)
    if len(groups) < 2 or not (total := book.totals[key]):
        return None

    def amount(group: list[JobView]) -> float:
        return sum(getattr(view.actual, key) or 0.0 for view in group)

    groups.sort(key=amount, reverse=True)
    named = groups[:_LARGEST] if groups[_LARGEST + 1 :] else groups
    bars = {
        label + " (partial)" * any(view.partial for view in group): amount(group)
        for label, group in zip(sweeps.folded_labels(named), named, strict=True)
    }
    if rest := [view for group in groups[len(named) :] for view in group]:
        bars[f"The other {counted(len(rest), 'run')}"] = amount(rest)
    return {
        "kind": "ranked",
        "section": "largest",
        "title": title,
        "caption": f"Shares of the total, {as_text(total)}.",
        "labels": list(map(units.spelled_out, bars)),
        "rest": len(named),
        "series": [
            {
                "name": title,
                "values": list(map(short, bars.values())),
                "texts": [f"{as_text(each)} ({each / total:.0%})" for each in bars.values()],
            }
        ],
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
        "caption": "Against starting each job at submission, net of pilots, pauses and transfers."
        + (f" It covers {cover}." if (cover := many_jobs.saving_cover(book)) else ""),
        "zone": clock.zone,
        "unit": f"{unit} CO2",
        "points": [[points[0][0], 0], *evenly(points)],
    }


def _trend(book: Summary) -> Chart | None:
    if len(book.groups) < 2 or not book.totals["co2_g"]:
        return None
    totals = {key: summary.totals(views) for key, views in book.groups.items()}
    if is_over_time := book.by in summary.PERIODS:
        every = book.periods()
        keys, which = every[-_TREND_BARS:], "latest"
    else:
        every = sorted(totals, key=lambda key: -(totals[key]["co2_g"] or 0))
        keys, which = every[:_GROUP_BARS], "largest"
    unit_g, unit = units.unit_for(max(t["co2_g"] or 0 for t in totals.values()), units.MASS_UNITS)
    grams = {
        name: [totals.get(key, {}).get(of) for key in keys]
        for name, of in (("Emitted", "co2_g"), ("Saved", "saved_co2_g"))
    }
    some = f"The {which} {len(keys)} of {len(every):,}. The table has them all."
    return {
        "kind": "bars" if is_over_time else "ranked",
        "section": "trend",
        "title": f"CO2 by {book.by}",
        "caption": some * (keys != every),
        "unit": f"{unit} CO2",
        "across": "",
        "labels": [units.spelled_out(key or "(none)") for key in keys],
        "series": [
            {
                "name": name,
                "values": [short((each or 0) / unit_g) for each in values],
                "texts": [shown(each, units.mass) for each in values],
            }
            for name, values in grams.items()
            if any(values)
        ],
    }


def _diagonal(book: Summary, key: str) -> Chart | None:
    pairs = [(view, figure) for view, figure in book.judged.get(key, ()) if figure.predicted]
    if not pairs:
        return None
    scale, unit = units.unit_for(max(figure.actual or 0 for _, figure in pairs), _UNITS[key])
    # Sorted by error, so that a sample keeps the worst at either end.
    sample = evenly(sorted(pairs, key=lambda pair: pair[1].error_pct or 0))
    some = f"{len(sample):,} of {len(pairs):,} jobs. " * (len(sample) < len(pairs))
    return {
        "kind": "diagonal",
        "section": "accuracy",
        "title": f"{LABELS[key]}, predicted against actual",
        "caption": f"{some}Above the line, the error is above zero.",
        "name": LABELS[key] if key == "co2" else key,
        "unit": unit,
        "points": [
            [
                short((figure.predicted or 0) / scale),
                short((figure.actual or 0) / scale),
                units.spelled_out(f"{view.job.id} {view.job.name}"[:_TIP_LENGTH]),
                figure.held,
                percent(figure.error_pct or 0),
            ]
            for view, figure in sample
        ],
    }


def charts(book: Summary, now: float) -> list[Chart]:
    found = [
        _by_size(book),
        timeline.chart(book.views, now),
        _saved(book),
        _trend(book),
        *(_diagonal(book, k) for k in LABELS),
    ]
    return list(filter(None, found))
