"""A file for node_exporter's textfile collector, which allows no timestamps."""

from collections import Counter
from collections.abc import Iterator

from ecosched.formats import units
from ecosched.reports.figures.summary import Summary
from ecosched.reports.figures.view import JobView

# All are gauges: settling a job or narrowing the filters can lower any of them.
_HELP = {
    "jobs": "Jobs in this report, by status.",
    "energy_joules": "Energy of all their runs, PUE included.",
    "co2_grams": "CO2 of all their runs.",
    "saved_co2_grams": "CO2 saved against starting at submission; may be negative.",
    "overhead_energy_joules": "Energy of pilots and earlier attempts.",
    "overhead_co2_grams": "CO2 of pilots and earlier attempts.",
    "job_duration_seconds": "A run's time so far, without pauses.",
    "job_energy_joules": "A run's energy so far, PUE included.",
    "job_component_energy_joules": "A run's energy, by component.",
    "job_co2_grams": "A run's CO2 so far.",
    "job_saved_co2_grams": "CO2 that a run saved against starting at submission.",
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


def _of_job(view: JobView, book: Summary) -> Iterator[_Sample]:
    job = view.job
    # Not `job`: that label is Prometheus's own.
    labels = _labels(
        id=job.id,
        name=job.name,
        project=job.request.project,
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
        for name, part in usage.components.items():
            more = _labels(component=name, method=part.method)
            yield "job_component_energy_joules", f"{labels},{more}", _joules(part.energy_kwh)
        if cost := book.costs[job.key]:
            yield "job_cost", labels, cost.total
        if sci := book.rates.sci(view):
            yield "job_sci_grams", labels, sci.per_run_g


def _samples(book: Summary) -> Iterator[_Sample]:
    for status, count in Counter(view.status for view in book.views).items():
        yield "jobs", _labels(status=status), count
    for prefix in ("", "overhead_"):
        yield f"{prefix}energy_joules", "", _joules(book.totals[f"{prefix}energy_kwh"])
    for prefix in ("", "overhead_", "saved_"):
        yield f"{prefix}co2_grams", "", book.totals[f"{prefix}co2_g"]
    for view in book.views:
        yield from _of_job(view, book)


def text(book: Summary) -> str:
    lines: dict[str, list[str]] = {name: [] for name in _HELP}
    for name, labels, value in _samples(book):
        if value is not None:
            lines[name].append(f"ecosched_{name}{labels and f'{{{labels}}}'} {value!r}\n")
    return "".join(
        f"# HELP ecosched_{name} {_HELP[name]}\n# TYPE ecosched_{name} gauge\n{''.join(samples)}"
        for name, samples in lines.items()
        if samples
    )
