"""CSV: our own columns, and CodeCarbon's."""

import csv
import io
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from ecosched.data import regions
from ecosched.formats import units
from ecosched.formats.times import iso, local_zone
from ecosched.reports.figures.summary import Summary
from ecosched.reports.figures.view import JobView
from ecosched.reports.sections.sources import grid_line
from ecosched.scheduler.accounting.imports import run_id

_PARTS = ("cpu", "gpu", "ram")
COLUMNS = """
    id name project site region state outcome partial submitted_at started_at finished_at
    duration_s energy_kwh co2_g cpu_energy_kwh cpu_method gpu_energy_kwh gpu_method ram_energy_kwh
    ram_method predicted_duration_s predicted_energy_kwh predicted_co2_g run_now_co2_g saved_co2_g
    pilot_energy_kwh pilot_co2_g paused_s gpu_hours epochs steps peak_memory_bytes
    peak_gpu_memory_bytes pue intensity_source intensity_basis cost currency sci_g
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


def _row(view: JobView, book: Summary) -> dict[str, Any]:
    job, usage = view.job, view.actual
    moments = ("submitted_at", "started_at", "finished_at")
    row: dict[str, Any] = {
        "id": job.id,
        "name": job.name,
        "project": job.request.project,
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
        "pue": job.request.pue,
        "intensity_source": grid_line(job.source, dated=False),
        "intensity_basis": job.source.basis,
    }
    if not usage:
        return row
    for name, part in usage.components.items():
        if name in _PARTS:
            row |= {f"{name}_energy_kwh": part.energy_kwh, f"{name}_method": part.method}
    cost, sci = book.costs[job.key], book.rates.sci(view)
    own = ("duration_s", "energy_kwh", "co2_g", "paused_s")
    peaks = ("peak_memory_bytes", "peak_gpu_memory_bytes")
    return row | {
        **{key: getattr(usage, key) for key in own + peaks},
        "partial": view.partial,
        "run_now_co2_g": view.run_now_co2_g,
        "saved_co2_g": view.saved_co2_g,
        "gpu_hours": view.gpu_hours,
        "epochs": usage.work and usage.work.epochs,
        "steps": usage.work and usage.work.steps,
        "cost": cost and cost.total,
        "currency": cost and book.rates.config.currency,
        "sci_g": sci and sci.per_run_g,
    }


def ours(book: Summary) -> str:
    return _written(COLUMNS, (_row(view, book) for view in book.views))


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
        "project_name": job.request.project or job.name,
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
        "pue": job.request.pue,
    }
    for name in _PARTS if usage.components else ():
        kwh = usage.components[name].energy_kwh if name in usage.components else 0.0
        # As in CodeCarbon, energy includes the PUE and power does not.
        watts = kwh / job.request.pue * units.JOULES_PER_KWH / seconds if seconds else None
        row |= {f"{name}_energy": kwh, f"{name}_power": watts}
    return row


def codecarbon(views: Sequence[JobView]) -> str:
    return _written(CODECARBON_COLUMNS, (_codecarbon_row(view) for view in views if view.actual))
