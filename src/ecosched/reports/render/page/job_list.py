"""Every job of a report, as data that page.js sorts and searches."""

from collections.abc import Callable
from typing import Any

from ecosched.formats import units
from ecosched.formats.times import clock
from ecosched.reports.figures.summary import Summary
from ecosched.reports.figures.view import JobView, user_of
from ecosched.reports.render.page.axes import short
from ecosched.reports.sections import many_jobs
from ecosched.reports.sections.labels import arguments_text, params_text
from ecosched.reports.sections.wording import UNKNOWN, percent, shown
from ecosched.scheduler.jobs.records import LOCAL

_HEADER = ("ID", "Job", "State", "Started", "Time", "Energy", "CO2", "CO2 error", "Saved")
_NUMBERS_FROM = _HEADER.index("Time")


def _row(view: JobView, with_user: bool) -> list[Any]:
    """Its cells, the line beneath its name, and the numbers by which its figures are sorted."""
    job, used = view.job, view.actual
    amounts: list[tuple[float | None, Callable[[float], str]]] = [
        (used.duration_s if used else None, units.duration),
        (used.energy_kwh if used else None, units.energy),
        (used.co2_g if used else None, units.mass),
        ((view.error_pct() or {}).get("co2"), percent),
        (view.saved_co2_g if used else None, units.mass),
    ]
    cells = [
        str(job.id),
        units.spelled_out(job.name),
        view.status + " (partial)" * bool(used and view.partial),
        clock(used.started_at, "%Y-%m-%d %H:%M") if used else UNKNOWN,
        *(shown(*amount) for amount in amounts),
    ]
    beneath = (
        job.spec.project,
        with_user and user_of(job),
        job.site != LOCAL and f"on {job.site}",
        job.sweep_id and f"sweep {job.sweep_id}: {params_text(job)}",
        arguments_text(job),
    )
    numbers = [None if value is None else short(value) for value, _ in amounts]
    return [cells, units.spelled_out(" · ".join(part for part in beneath if part)), numbers]


def listing(book: Summary) -> dict[str, Any]:
    with_user = len({user_of(view.job) for view in book.views}) > 1
    return {
        "header": _HEADER,
        "numbersFrom": _NUMBERS_FROM,
        "sortedBy": _HEADER.index("Energy" if book.totals["co2_g"] is None else "CO2"),
        "rows": [_row(view, with_user) for view in many_jobs.largest_first(book)],
    }
