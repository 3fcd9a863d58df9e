"""The charts of one job."""

from collections.abc import Sequence
from itertools import groupby

from ecosched.data.series import Series, Span
from ecosched.formats import units
from ecosched.reports.figures.account import Account
from ecosched.reports.figures.view import JobView, figures
from ecosched.reports.render.page.axes import MOST_POINTS, Chart, Clock, short
from ecosched.reports.sections import one_job, sites, sources
from ecosched.reports.sections.wording import bound, percent
from ecosched.scheduler.accounting.spans import whole, worked
from ecosched.scheduler.jobs.job import Kind, State

_POWER_POINTS = 400
_EPOCH_BARS = 120
_MARGIN = 0.15


def _window(
    name: str, grams: str | None, spans: Sequence[Span], series: Series, clock: Clock
) -> Chart:
    longest = max(spans, key=lambda span: span[1] - span[0])
    middle = (longest[0] + longest[1]) / 2
    return {
        "name": name if grams is None else f"{name}: {grams}",
        "pieces": [clock.steps(series, *span, 2 * MOST_POINTS // len(spans)) for span in spans],
        "mark": [clock(middle), short(series.mean(middle, middle))],
    }


def _partly(view: JobView) -> str:
    return " (partial)" * bool(view.actual and view.partial)


def _grid(account: Account) -> Chart | None:
    view, job = account.view, account.view.job
    title, name = "When it will run", "As planned"
    if view.actual and view.folder:
        spans = account.record.working_spans() or worked(job, view.actual, view.folder) or []
        length_s, grams = view.actual.duration_s, view.actual.co2_g
        title, name = "When it ran", "The run" + _partly(view)
        if not spans:
            spans, name = [whole(view.actual)], f"{name}, with pauses at unknown times"
    elif job.plan and job.estimate and job.expected and job.state != State.DONE:
        spans, length_s, grams = job.plan.segments, job.estimate.duration_s, job.expected.co2_g
    else:
        return None
    if not spans:
        return None
    start, end = min(job.queued_at, spans[0][0]), max(spans[-1][1], job.queued_at + length_s)
    margin_s = _MARGIN * (end - start)
    wide = start - margin_s / 3, max(end + margin_s, min(job.deadline or 0, end + 3 * margin_s))
    # A finished job shows the slots that priced it, which a service's may since have left behind.
    kept = view.folder.kept_intensity() if view.folder and job.state == State.DONE else None
    series = kept if kept and job.source.kind == "live" else account.series(*wide)
    if not series:
        return None
    start, end = min(start, max(wide[0], series.start)), max(end, min(wide[1], series.end))
    clock = Clock(start)

    def mass(value: float | None) -> str | None:
        words = "" if view.actual else bound(job.estimate)
        return None if value is None else words + units.mass(value)

    chart = {
        "kind": "grid",
        "section": "grid",
        "title": title,
        "caption": f"{sources.grid_line(job.source)}.",
        "zone": clock.zone,
        "curve": clock.steps(series, start, end),
        "run": _window(name, mass(grams), spans, series, clock),
    }
    if job.kind not in (Kind.FOREGROUND, Kind.TRACKED):
        at_once = [(job.queued_at, job.queued_at + length_s)]
        name = f"Started at once{sites.baseline(job)}{_partly(view)}"
        usual = (
            series if (first := job.on_first_site()) is job else account.series(*at_once[0], first)
        )
        if usual:
            chart["atOnce"] = _window(name, mass(view.run_now_co2_g), at_once, usual, clock)
    forecast = account.forecast if view.actual and job.source.kind == "live" else None
    if forecast and max(start, forecast.start) < min(end, forecast.end):
        chart["forecast"] = clock.steps(
            forecast, max(start, forecast.start), min(end, forecast.end)
        )
    return chart


def _power(account: Account) -> Chart | None:
    intervals, actual = account.record.intervals, account.view.actual
    if not (intervals and actual):
        return None
    start, end = intervals[0].start, intervals[-1].end
    step_s, clock = max(end - start, 1e-3) / _POWER_POINTS, Clock(start)
    names = [name for name in ("gpu", "cpu", "ram") if name in actual.components]
    rows: list[list[float]] = []
    ended_at = start
    for _, grouped in groupby(intervals, lambda interval: (interval.start - start) // step_s):
        group = list(grouped)
        if not (seconds := sum(interval.end - interval.start for interval in group)):
            continue
        if group[0].start - ended_at > max(step_s, 1):  # it was stopped, or the machine slept
            rows.append([clock(ended_at), *(0 for _ in names)])
        kwh = (sum(getattr(interval, f"{name}_kwh") for interval in group) for name in names)
        watts = (short(each * units.JOULES_PER_KWH / seconds) for each in kwh)
        rows.append([clock(group[0].start), *watts])
        ended_at = group[-1].end
    if not rows:
        return None
    return {
        "kind": "power",
        "section": "components",
        "title": "Power over time",
        "caption": f"Power over time{_partly(account.view)}, at PUE {account.view.job.pue:g}.",
        "zone": clock.zone,
        "names": [name.upper() for name in names],
        "rows": [*rows, [clock(end), *rows[-1][1:]]],
    }


def _against(account: Account) -> Chart | None:
    """Only a whole run has an error."""
    view = account.view
    rows = [
        {
            "label": figure.label,
            "error": short(figure.error_pct),
            "range": None
            if bound(view.job.estimate) or not figure.bounds
            else [short(100 * (end / figure.actual - 1)) for end in figure.bounds],
            "text": percent(figure.error_pct),
        }
        for figure in (figures(view) if view.error_pct() else ())
        if figure.actual and figure.error_pct is not None
    ]
    if not rows:
        return None
    return {
        "kind": "against",
        "section": "figures",
        "title": "Predicted and actual",
        "caption": "The prediction is as it stood at submission."
        if account.view.job.kind != Kind.TRACKED
        else "The prediction is from the first epochs.",
        "rows": rows,
    }


def _epochs(account: Account) -> Chart | None:
    groups = account.grouped_epochs(_EPOCH_BARS)
    if len(groups) < 2:
        return None
    kwh = [each.energy_kwh / each.count for each in groups]
    unit_kwh, unit = units.unit_for(max(kwh), units.ENERGY_UNITS)
    several = any(each.count > 1 for each in groups)
    return {
        "kind": "bars",
        "section": "epochs",
        "title": "Energy by epoch",
        "caption": "A bar for several epochs shows their mean." * several,
        "unit": f"{unit} per epoch",
        "across": "Epoch",
        "labels": [one_job.epoch_label(each) for each in groups],
        "series": [{"name": "Energy", "values": [short(each / unit_kwh) for each in kwh]}],
    }


def charts(account: Account) -> list[Chart]:
    return [chart for make in (_grid, _against, _power, _epochs) if (chart := make(account))]
