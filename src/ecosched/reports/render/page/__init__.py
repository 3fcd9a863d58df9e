"""A report as one page that loads nothing: its words in HTML, and its charts drawn by ECharts."""

import re
import time
from collections.abc import Sequence
from typing import Any

from ecosched.formats import units
from ecosched.formats.times import clock
from ecosched.formats.units import counted
from ecosched.reports.figures import rates, summary
from ecosched.reports.figures.account import Account
from ecosched.reports.figures.summary import Summary
from ecosched.reports.figures.view import JobView, figures, moment_of, without_rounding
from ecosched.reports.render.page import document, job_charts, job_list, queue_charts
from ecosched.reports.render.page.axes import Chart
from ecosched.reports.render.page.document import Headline
from ecosched.reports.sections import many_jobs, one_job, sites, sources, sweeps
from ecosched.reports.sections.labels import params_text
from ecosched.reports.sections.wording import Section, bound, shown
from ecosched.scheduler.jobs.job import Kind, State
from ecosched.scheduler.jobs.records import LOCAL

_LISTED = 50
_JOB_ORDER = "grid figures error saving run components epochs sources warnings"
_MANY_ORDER = "largest ranking trend months jobs totals timeline saved accuracy sources"
_FILE_NAME_LENGTH = 60


def _saving(label: str, views: Sequence[JobView], cover: str = "") -> list[Headline]:
    """`cover` names the runs that can be compared, where that is not all of them."""
    compared = [view for view in views if view.saved_co2_g is not None]
    if not (run_now_g := sum(view.run_now_co2_g or 0 for view in compared)):
        return []
    saved_g = without_rounding(sum(view.saved_co2_g or 0 for view in compared), run_now_g)
    value = units.mass(saved_g)
    if all(view.actual and view.partial for view in compared):
        return [Headline(f"{label} (partial)", value, "only for the part that ran")]
    if not saved_g:
        return [
            Headline(label, value, "the same as starting at once" + f", for {cover}" * bool(cover))
        ]
    share = f"{saved_g / run_now_g:.1%}"
    remark = f"{share} net, against starting at once"
    if cover:
        remark = f"{share} of the {units.mass(run_now_g)} that {cover} would have emitted at once"
    tone = ("good" if saved_g > 0 else "bad") if compared[0].actual else ""
    remark += sites.saving_split(compared) + one_job.saving_caveat(compared)
    return [Headline(label, value, remark, tone)]


def _page(
    order: str, sections: list[Section], charts: list[Chart], now: float, name: str, **values: Any
) -> str:
    by_key = {chart["section"]: Section(chart["section"], chart["title"]) for chart in charts}
    by_key |= {section.key: section for section in sections}
    in_order = [by_key.pop(key) for key in order.split() if key in by_key]
    file_name = "-".join(re.findall(r"[^\W_]+", name.lower()))[:_FILE_NAME_LENGTH]
    return document.render(
        document.templates().get_template("page.html"),
        document.asset("page.js"),
        (),
        sections=[*in_order, *by_key.values()],
        charts=charts,
        as_of=clock(now, "%d %b %Y %H:%M %Z").lstrip("0"),
        file_name=f"{file_name}-{clock(now, '%Y-%m-%d')}",
        **values,
    )


def _caution(view: JobView) -> str:
    """Why its figures are not those of a whole run."""
    if not view.partial or view.job.kind == Kind.IMPORTED:
        return ""
    status = view.status.replace("_", " ")
    if view.job.state == State.DONE:
        what = "only of the part that ran" if view.actual else "only predictions"
        return f"This job did not finish ({status}). Its figures are {what}."
    if view.actual:
        return f"This job is still {status}. Its figures are partial, and will change."
    return f"This job has not started ({status}). Its figures are predictions."


def of_job(account: Account) -> str:
    view, job, headlines = account.view, account.view.job, []
    for figure in reversed(figures(view)):
        predicted = bound(job.estimate) + shown(figure.predicted, figure.as_text)
        if not view.actual:
            headlines.append(Headline(figure.label, predicted, "predicted"))
            continue
        remark = "" if figure.predicted is None else f"predicted {predicted}"
        label = figure.label + " (partial)" * view.partial
        remark += " for the whole run" * bool(remark and view.partial)
        headlines.append(Headline(label, shown(figure.actual, figure.as_text), remark))
    if account.saving:
        headlines += _saving("CO2 saved" if view.actual else "Predicted saving", [view])
    day = clock(moment_of(job), "%d %b %Y").lstrip("0")
    site = job.site != LOCAL and job.site
    point = job.sweep_id and f"sweep {job.sweep_id}: {params_text(job)}"
    place = job.source.region_name
    about = (f"Job {job.id}", view.status, point, job.spec.project, site, place, day)
    return _page(
        _JOB_ORDER,
        one_job.sections(account),
        job_charts.charts(account),
        time.time(),
        f"job {job.id} {job.name}",
        title=job.name,
        about=list(filter(None, about)),
        caution=_caution(view),
        source=_source([view], [sources.grid_line(job.source)]),
        headlines=headlines,
        listing=None,
    )


def _source(views: Sequence[JobView], grids: list[str]) -> str:
    """For a chart that is shown without its page."""
    facts = {"Energy": many_jobs.methods_line(views), "Grid": "; ".join(grids)}
    return " ".join(f"{label}: {text}." for label, text in facts.items() if text)


def _total_co2(book: Summary) -> Headline:
    grams = book.totals["co2_g"]
    priced = sum(bool(view.actual and view.actual.co2_g is not None) for view in book.ran)
    remark = rates.equivalents_text(grams).partition(", or")[0] if grams else ""
    if not summary.adds_up(book.views):
        remark = "marginal and average figures do not add up"
    elif priced < len(book.ran):
        remark = f"known for only {priced:,} of {counted(len(book.ran), 'run')}"
    if further_g := book.totals["overhead_co2_g"]:
        remark += "; " * bool(remark) + f"pilots and earlier attempts add {units.mass(further_g)}"
    return Headline("Total CO2", shown(grams, units.mass), remark)


def of_many(book: Summary, now: float) -> str:
    total = book.totals
    gpus = f"{units.number(total['gpu_hours'])} GPU-hours" if total["gpu_hours"] else ""
    partial = sum(view.partial for view in book.ran)
    runs = f"in {counted(total['runs'], 'run')}" + f", {partial:,} of them partial" * bool(partial)
    headlines = [
        _total_co2(book),
        Headline("Energy", shown(total["energy_kwh"], units.energy), runs),
        Headline("Run time", shown(total["duration_s"], units.duration), gpus),
    ]
    if summary.adds_up(book.views):
        headlines += _saving("CO2 saved", book.ran, many_jobs.saving_cover(book))
    jobs = [view.job for view in book.views]
    projects = {job.spec.project for job in jobs}
    title = (projects.pop() if len(projects) == 1 else None) or "Energy and CO2"
    sections = many_jobs.sections(book, _LISTED)
    if sweeps.is_one(book.views):
        title = f"Sweep {jobs[0].sweep_id}: {sweeps.name_of(jobs)}"
        sections.append(many_jobs.largest(book, _LISTED))
    about = [counted(len(jobs), "job"), many_jobs.period(book), book.scope and f"only {book.scope}"]
    unfinished = sum(job.state != State.DONE and job.kind != Kind.SCHEDULE for job in jobs)
    caution = f"With {counted(unfinished, 'job')} unfinished, these are the totals so far."
    return _page(
        _MANY_ORDER,
        sections,
        queue_charts.charts(book, now),
        now,
        f"{title} {book.scope}",
        title=title,
        about=list(filter(None, about)),
        caution=caution * bool(unfinished),
        source=_source(book.ran, many_jobs.grid_lines(book.ran)),
        headlines=headlines,
        listing=job_list.listing(book),
    )
