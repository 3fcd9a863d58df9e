"""Reports for other programs: JSON, our CSV and CodeCarbon's, Prometheus, and Markdown."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from datetime import datetime
from decimal import Decimal
from typing import Any

from ecosched import __version__
from ecosched.data import regions
from ecosched.errors import InputError
from ecosched.formats import units
from ecosched.formats.times import iso, local_zone
from ecosched.formats.units import counted
from ecosched.reports.figures import rates
from ecosched.reports.figures.account import Account
from ecosched.reports.figures.rates import Cost, Rates, equivalents
from ecosched.reports.figures.summary import LABELS, Summary, adds_up, totals
from ecosched.reports.figures.view import JobView, known_sum, user_of
from ecosched.reports.render.documents import Document, job_document
from ecosched.reports.sections import many_jobs, one_job, sites, sources, sweeps
from ecosched.reports.sections.sources import grid_line
from ecosched.reports.sections.wording import Table
from ecosched.scheduler.accounting.imports import run_id

_PARTS = ("cpu", "gpu", "ram")
COLUMNS = """
    id name project site region state outcome partial submitted_at started_at finished_at
    duration_s energy_kwh co2_g cpu_energy_kwh cpu_method gpu_energy_kwh gpu_method ram_energy_kwh
    ram_method predicted_duration_s predicted_energy_kwh predicted_co2_g run_now_co2_g saved_co2_g
    pilot_energy_kwh pilot_co2_g paused_s gpu_hours epochs steps peak_memory_bytes
    peak_gpu_memory_bytes pue intensity_source intensity_basis cost currency sci_g
    saved_by_waiting_co2_g saved_by_moving_co2_g moved_from
    user sweep_id params attempts earlier_energy_kwh earlier_co2_g run_id
"""
CODECARBON_COLUMNS = """
    timestamp project_name run_id experiment_id duration emissions emissions_rate cpu_power
    gpu_power ram_power cpu_energy gpu_energy ram_energy energy_consumed water_consumed
    country_name country_iso_code region cloud_provider cloud_region os python_version
    codecarbon_version cpu_count cpu_model gpu_count gpu_model longitude latitude ram_total_size
    tracking_mode cpu_utilization_percent gpu_utilization_percent ram_utilization_percent
    ram_used_gb on_cloud pue wue
"""


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula, so that gets an apostrophe."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    text = units.spelled_out(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _written(columns: str, rows: Iterable[dict[str, Any]]) -> str:
    text = io.StringIO()
    # Quoted, so that a sheet which splits on semicolons finds no new cell in a name.
    writer = csv.DictWriter(
        text, columns.split(), lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC
    )
    text.write(",".join(columns.split()) + "\n")
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _row(view: JobView, summary: Summary) -> dict[str, Any]:
    job, usage = view.job, view.actual
    moments = ("submitted_at", "started_at", "finished_at")
    row: dict[str, Any] = {
        "id": job.id,
        "name": job.name,
        "project": job.spec.project,
        "site": job.site,
        "region": job.source.region,
        "state": job.state,
        "outcome": job.outcome,
        **{key: iso(moment) for key in moments if (moment := getattr(job, key))},
        "predicted_duration_s": job.estimate and job.estimate.duration_s,
        "predicted_energy_kwh": job.estimate and job.estimate.energy_kwh,
        "predicted_co2_g": job.prediction and job.prediction.co2_g,
        "pilot_energy_kwh": job.pilot and job.pilot.energy_kwh,
        "pilot_co2_g": job.pilot and job.pilot.co2_g,
        "pue": job.pue,
        "intensity_source": grid_line(job.source, dated=False),
        "intensity_basis": job.source.basis,
        "user": user_of(job),
        "run_id": str(run_id(job)),
        "sweep_id": job.sweep_id,
        "params": json.dumps(job.captured.params) if job.sweep_id else None,
        "attempts": job.attempt,
        "earlier_energy_kwh": known_sum(each.energy_kwh for each in job.earlier_runs),
        "earlier_co2_g": known_sum(each.co2_g for each in job.earlier_runs),
    }
    if not usage:
        return row
    for name, part in usage.components.items():
        if name in _PARTS:
            row |= {f"{name}_energy_kwh": part.energy_kwh, f"{name}_method": part.method}
    cost, sci = summary.costs[job.key], summary.rates.sci(view)
    own = ("duration_s", "energy_kwh", "co2_g", "paused_s")
    peaks = ("peak_memory_bytes", "peak_gpu_memory_bytes")
    return row | {
        **{key: getattr(usage, key) for key in own + peaks},
        "partial": view.partial,
        "run_now_co2_g": view.run_now_co2_g,
        "saved_co2_g": view.saved_co2_g,
        **sites.savings(view),
        "gpu_hours": view.gpu_hours,
        "epochs": usage.work and usage.work.epochs,
        "steps": usage.work and usage.work.steps,
        "cost": cost and cost.total,
        "currency": cost and summary.rates.config.currency,
        "sci_g": sci and sci.per_run_g,
    }


def ours(summary: Summary) -> str:
    return _written(COLUMNS, (_row(view, summary) for view in summary.views))


def _place(code: str | None) -> dict[str, str]:
    known = regions.all_regions()
    if not (region := known.get(code or "")):
        return {}
    place = {"on_cloud": "N"}
    if (country := known.get(region.zone[:2])) and country.kind == "country":
        place |= {"country_name": country.name, "country_iso_code": country.other_names[0]}
    if region.kind == "cloud":
        provider, _, name = region.code.partition(":")
        place |= {"on_cloud": "Y", "cloud_provider": provider, "cloud_region": name}
    elif region is not country:
        place["region"] = region.name.lower()
    return place


def _codecarbon_row(view: JobView) -> dict[str, Any]:
    job, usage = view.job, view.actual
    assert usage
    ended_at = job.finished_at or usage.started_at + usage.duration_s + usage.paused_s
    kg, seconds = None if usage.co2_g is None else usage.co2_g / 1e3, usage.duration_s
    row = {
        "timestamp": datetime.fromtimestamp(ended_at, local_zone()).strftime("%Y-%m-%dT%H:%M:%S"),
        "project_name": job.spec.project or job.name,
        "run_id": str(run_id(job)),
        "experiment_id": job.name,
        "duration": seconds,
        "emissions": kg,
        "emissions_rate": kg / seconds if kg is not None and seconds else None,
        "energy_consumed": usage.energy_kwh,
        **_place(job.source.region),
        "cpu_count": job.cpus,
        "gpu_count": view.gpus,
        "tracking_mode": "process",
        "pue": job.pue,
    }
    for name in _PARTS if usage.components else ():
        kwh = usage.components[name].energy_kwh if name in usage.components else 0.0
        # As in CodeCarbon, energy includes the PUE and power does not.
        watts = kwh / job.pue * units.JOULES_PER_KWH / seconds if seconds else None
        row |= {f"{name}_energy": kwh, f"{name}_power": watts}
    return row


def codecarbon(views: Sequence[JobView]) -> str:
    return _written(CODECARBON_COLUMNS, (_codecarbon_row(view) for view in views if view.actual))


# All are gauges: settling a job or narrowing the filters can lower any of them.
_HELP = {
    "jobs": "Jobs in this report, by status.",
    "energy_joules": "Energy of all their runs, PUE included.",
    "co2_grams": "CO2 of all their runs.",
    "saved_co2_grams": "CO2 saved against starting at submission; may be negative.",
    "saved_by_waiting_co2_grams": "The part of that which waiting saved.",
    "saved_by_moving_co2_grams": "The part of that which running on another site saved.",
    "overhead_energy_joules": "Energy of pilots and earlier attempts.",
    "overhead_co2_grams": "CO2 of pilots and earlier attempts.",
    "job_duration_seconds": "A run's time so far, without pauses.",
    "job_energy_joules": "A run's energy so far, PUE included.",
    "job_component_energy_joules": "A run's energy, by component.",
    "job_co2_grams": "A run's CO2 so far.",
    "job_saved_co2_grams": "CO2 that a run saved against starting at submission.",
    "job_saved_by_waiting_co2_grams": "The part of that which waiting saved.",
    "job_saved_by_moving_co2_grams": "The part of that which leaving the site moved_from saved.",
    "job_predicted_duration_seconds": "Duration as predicted at submission.",
    "job_predicted_energy_joules": "Energy as predicted at submission.",
    "job_predicted_co2_grams": "CO2 as predicted at submission.",
    "job_cost": "A run's cost, in the configured currency.",
    "job_sci_grams": "Software Carbon Intensity: operational and embodied CO2 per run.",
}

_Sample = tuple[str, str, float | None]


def _labels(**labels: object) -> str:
    def escaped(value: object) -> str:
        return units.spelled_out(str(value or "")).replace("\\", "\\\\").replace('"', '\\"')

    return ",".join(f'{name}="{escaped(value)}"' for name, value in labels.items())


def _joules(kwh: float | None) -> float | None:
    return None if kwh is None else kwh * units.JOULES_PER_KWH


def _of_job(view: JobView, summary: Summary) -> Iterator[_Sample]:
    job = view.job
    # Not `job`: that label is Prometheus's own.
    labels = _labels(
        id=job.id,
        name=job.name,
        project=job.spec.project,
        site=job.site,
        region=job.source.region,
        basis=job.source.basis,
    )
    if job.estimate:
        yield "job_predicted_duration_seconds", labels, job.estimate.duration_s
        yield "job_predicted_energy_joules", labels, _joules(job.estimate.energy_kwh)
    if job.prediction:
        yield "job_predicted_co2_grams", labels, job.prediction.co2_g
    if usage := view.actual:
        yield "job_duration_seconds", labels, usage.duration_s
        yield "job_energy_joules", labels, _joules(usage.energy_kwh)
        yield "job_co2_grams", labels, usage.co2_g
        yield "job_saved_co2_grams", labels, view.saved_co2_g
        yield "job_saved_by_waiting_co2_grams", labels, view.saved_by_waiting_g
        origin = _labels(moved_from=sites.moved_from(job))
        yield "job_saved_by_moving_co2_grams", f"{labels},{origin}", view.saved_by_moving_g
        for name, part in usage.components.items():
            more = _labels(component=name, method=part.method)
            yield "job_component_energy_joules", f"{labels},{more}", _joules(part.energy_kwh)
        if cost := summary.costs[job.key]:
            yield "job_cost", labels, cost.total
        if sci := summary.rates.sci(view):
            yield "job_sci_grams", labels, sci.per_run_g


def _samples(summary: Summary) -> Iterator[_Sample]:
    for status, count in Counter(view.status for view in summary.views).items():
        yield "jobs", _labels(status=status), count
    for prefix in ("", "overhead_"):
        yield f"{prefix}energy_joules", "", _joules(summary.totals[f"{prefix}energy_kwh"])
    for prefix in ("", "overhead_", "saved_", "saved_by_waiting_", "saved_by_moving_"):
        yield f"{prefix}co2_grams", "", summary.totals[f"{prefix}co2_g"]
    for view in summary.views:
        yield from _of_job(view, summary)


def prometheus(summary: Summary) -> str:
    """For node_exporter's textfile collector, which allows no timestamps."""
    lines: dict[str, list[str]] = {name: [] for name in _HELP}
    for name, labels, value in _samples(summary):
        if value is not None:
            lines[name].append(f"ecosched_{name}{labels and f'{{{labels}}}'} {value!r}\n")
    return "".join(
        f"# HELP ecosched_{name} {_HELP[name]}\n# TYPE ecosched_{name} gauge\n{''.join(samples)}"
        for name, samples in lines.items()
        if samples
    )


_MARKUP = re.compile(r"[\\`*_{}\[\]<>|~&$#!@]|:(?=//)|(?<=www)\.")
_MOST_ROWS = 100


def _plain(text: str) -> str:
    return _MARKUP.sub(lambda match: f"\\{match[0]}", units.spelled_out(text))


def _table(table: Table) -> str:
    rule = ["---" if n < table.numbers_from else "---:" for n in range(len(table.header))]
    header, *rows = ([_plain(cell) for cell in row] for row in (table.header, *table.rows))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _hardware(summary: Summary) -> str:
    kinds = {(view.job.cpus, view.gpus): None for view in summary.ran}
    sizes = [f"{cpus} x CPU" + f", {gpus} x GPU" * bool(gpus) for cpus, gpus in sorted(kinds)]
    return "; ".join(sizes[:5] + ["others"] * bool(sizes[5:]))


def _front_matter(summary: Summary) -> str:
    places = dict.fromkeys(filter(None, (view.job.source.region_name for view in summary.ran)))
    methods = many_jobs.methods_line(summary.ran)
    texts = {
        "source": f"ecosched {__version__}" + f" (energy: {methods})" * bool(methods),
        "geographical_location": "; ".join(places),
        "hardware_used": _hardware(summary),
    }
    # In grams, and never as 1e-07, which YAML would read as text.
    grams = Decimal(f"{summary.totals['co2_g']:.9g}")
    lines = [
        f"  {key}: {json.dumps(units.spelled_out(text), ensure_ascii=False)}"
        for key, text in texts.items()
        if text
    ]
    return "\n".join(["---", "co2_eq_emissions:", f"  emissions: {grams:f}", *lines, "---"])


def _sentences(summary: Summary) -> list[str]:
    total, views = summary.totals, summary.ran
    alone = views[0] if len(views) == 1 else None
    subject = f'The run "{alone.job.name}"' if alone else f"The {len(views):,} runs"
    gpus = f" ({units.number(total['gpu_hours'])} GPU-hours)" if total["gpu_hours"] else ""
    found = [
        f"{subject} took {units.duration(total['duration_s'])}{gpus}, used "
        f"{units.energy(total['energy_kwh'])} at a PUE of {many_jobs.pue_line(views)}, and emitted "
        f"{units.mass(total['co2_g'])} of CO2: {rates.equivalents_text(total['co2_g'])}."
    ]
    if partial := sum(view.partial for view in views):
        found.append(f"The figures of {counted(partial, 'run')} are partial.")
    if saving := one_job.saving_line(alone) if alone else many_jobs.saving_line(summary):
        lost = ", so it added emissions" * saving.startswith("-")
        found.append(f"Scheduling saved {saving}{lost}.")
    if total["overhead_co2_g"]:
        further = units.mass(total["overhead_co2_g"])
        found.append(f"Pilots and earlier attempts emitted a further {further}.")
    if summary.sci:
        found.append(
            f"The {'' if alone else 'mean '}SCI score is {summary.rates.sci_text(summary.sci)}."
        )
    if methods := many_jobs.methods_line(views):
        found.append(f"Energy was recorded with ecosched {__version__}: {methods}.")
    grids = [sources.grid_line(alone.job.source)] if alone else many_jobs.grid_lines(views)
    found.append(f"Grid intensity: {'; '.join(grids)}.")
    return found + many_jobs.source_remarks(views)


def markdown(summary: Summary) -> str:
    """A paragraph and a table for a paper, under the front matter of a model card."""
    if not adds_up(summary.views):
        raise InputError(
            "These jobs have no total CO2: marginal and average figures do not add up.",
            "Choose jobs of one kind, by id or with the filters.",
        )
    if summary.totals["co2_g"] is None:
        raise InputError("No emissions are on record for that yet.", "Choose a job that has run.")
    if len(summary.ran) == 1:
        table = one_job.comparison_table(summary.ran[0])
    elif len(summary.ran) > _MOST_ROWS or summary.asked_by:
        table = many_jobs.trend_table(summary)
    else:
        table = many_jobs.jobs_table(summary.ran)
    paragraph = _plain(" ".join(_sentences(summary)))
    return (
        f"{_front_matter(summary)}\n\n## Energy and emissions\n\n{paragraph}\n\n{_table(table)}\n"
    )


def _rated(view: JobView, rates: Rates, cost: Cost | None) -> Document:
    return {"cost": rates.cost_document(cost), "sci": rates.sci_document(rates.sci(view))}


def _equivalents(co2_g: float | None) -> Document | None:
    return None if co2_g is None else equivalents(co2_g)


def account_document(account: Account) -> Document:
    view = account.view
    return job_document(view) | {
        "co2_error_g": account.error_split and asdict(account.error_split),
        "saving_g": account.saving and asdict(account.saving),
        "epochs": [vars(epochs) for epochs in account.epochs],
        "equivalents": _equivalents(view.actual.co2_g if view.actual else None),
        **_rated(view, account.rates, account.cost),
    }


def summary_document(summary: Summary) -> Document:
    rates = summary.rates
    groups = [
        {"key": key or None, **totals(views), "cost": rates.cost_document(summary.cost_of(views))}
        for key, views in summary.groups.items()
    ]
    for group, views in zip(groups, summary.groups.values(), strict=True):
        if summary.by == "user":
            months = Summary(views, rates, "month").groups
            group["months"] = [{"key": key, **totals(some)} for key, some in months.items()]
    more = {
        "cost": rates.cost_document(summary.cost_of(summary.ran)),
        "sci": rates.sci_document(summary.sci),
        "equivalents": _equivalents(summary.totals["co2_g"]),
    }
    return {
        "jobs": [
            job_document(v) | _rated(v, rates, summary.costs.get(v.job.key)) for v in summary.views
        ],
        "totals": summary.totals | more,
        "trend": {"by": summary.by, "groups": groups},
        "ranking": {key: list(ids) for key, ids in sweeps.ranks(summary.views).items()}
        if sweeps.is_one(summary.views)
        else None,
        "accuracy": {key: (each := summary.accuracy.get(key)) and asdict(each) for key in LABELS},
    }


WRITERS: dict[str, Callable[[Summary], str]] = {
    "csv": ours,
    "codecarbon": lambda summary: codecarbon(summary.views),
    "prometheus": prometheus,
    "markdown": markdown,
}
