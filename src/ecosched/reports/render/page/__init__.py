"""A report as one page that loads nothing: its words in HTML, and its charts drawn by ECharts."""

import base64
import gzip
import hashlib
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from ecosched import __version__
from ecosched.formats import units
from ecosched.formats.times import clock
from ecosched.reports.figures import rates
from ecosched.reports.figures.account import Account
from ecosched.reports.figures.summary import Summary
from ecosched.reports.figures.view import figures, moment_of, without_rounding
from ecosched.reports.render.page import job_charts, queue_charts
from ecosched.reports.render.page.axes import Chart
from ecosched.reports.sections import many_jobs, one_job
from ecosched.reports.sections.wording import Section, counted, shown

_LISTED = 25
_JOB_ORDER = "grid figures error saving run components epochs sources warnings"
_MANY_ORDER = "timeline saved totals trend accuracy jobs sources"


@dataclass(frozen=True)
class Headline:
    label: str
    value: str
    remark: str = ""
    tone: str = ""


def _saving(saved_g: float | None, run_now_g: float | None, label: str) -> list[Headline]:
    if saved_g is None or not run_now_g:
        return []
    saved_g = without_rounding(saved_g, run_now_g)
    tone = "good" if saved_g > 0 else "bad"
    remark = f"{saved_g / run_now_g:.1%} net, against starting at once"
    if not saved_g:
        remark, tone = "the same as starting at once", ""
    return [Headline(label, units.mass(saved_g), remark, tone)]


def _asset(name: str) -> str:
    raw = (files(__package__) / name).read_bytes()
    return (gzip.decompress(raw) if name.endswith(".gz") else raw).decode()


def _harmless(value: Any) -> Any:
    return units.spelled_out(value) if type(value) is str else value


def _page(order: str, sections: list[Section], charts: list[Chart], **values: Any) -> str:
    by_key = {chart["section"]: Section(chart["section"], chart["title"]) for chart in charts}
    by_key |= {section.key: section for section in sections}
    scripts = [_asset("echarts.min.js.gz"), _asset("page.js")]
    digests = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    environment = jinja2.Environment(
        autoescape=True, finalize=_harmless, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string(_asset("page.html")).render(
        sections=[by_key[key] for key in order.split() if key in by_key],
        charts=charts,
        style=Markup(_asset("page.css")),
        scripts=[Markup(script) for script in scripts],
        digests=Markup(" ".join(f"'sha256-{digest}'" for digest in digests)),
        version=__version__,
        **values,
    )


def of_job(account: Account) -> str:
    view, job, headlines = account.view, account.view.job, []
    for figure in reversed(figures(view)):
        predicted = shown(figure.predicted, figure.as_text)
        if not view.actual:
            headlines.append(Headline(figure.label, predicted, "predicted"))
            continue
        remark = "" if figure.predicted is None else f"predicted {predicted}"
        label = figure.label + " (partial)" * view.partial
        headlines.append(Headline(label, shown(figure.actual, figure.as_text), remark))
    if account.saving:
        label = "CO2 saved" if view.actual else "Predicted saving"
        headlines += _saving(view.saved_co2_g, view.run_now_co2_g, label)
    day = clock(moment_of(job), "%d %b %Y").lstrip("0")
    site = job.site != "local" and job.site
    about = (f"Job {job.id}", view.status, job.spec.project, site, job.source.region_name, day)
    return _page(
        _JOB_ORDER,
        one_job.sections(account),
        job_charts.charts(account),
        title=job.name,
        about=list(filter(None, about)),
        headlines=headlines,
    )


def of_many(book: Summary, now: float) -> str:
    total = book.totals
    by_car = rates.equivalents_text(total["co2_g"]).partition(", or")[0] if total["co2_g"] else ""
    gpus = f"{units.number(total['gpu_hours'])} GPU-hours" if total["gpu_hours"] else ""
    headlines = [
        Headline("CO2", shown(total["co2_g"], units.mass), by_car),
        Headline(
            "Energy",
            shown(total["energy_kwh"], units.energy),
            f"in {counted(total['runs'], 'run')}",
        ),
        Headline("Run time", shown(total["duration_s"], units.duration), gpus),
        *_saving(total["saved_co2_g"], total["run_now_co2_g"], "CO2 saved"),
    ]
    projects = {view.job.spec.project for view in book.views}
    project = projects.pop() if len(projects) == 1 else None
    return _page(
        _MANY_ORDER,
        many_jobs.sections(book, _LISTED),
        queue_charts.charts(book, now),
        title=project or "Energy and CO2",
        about=[counted(len(book.views), "job"), many_jobs.period(book)],
        headlines=headlines,
    )
