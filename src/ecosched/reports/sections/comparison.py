"""Two variants of a job side by side, from their runs or from their pilots."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ecosched.errors import InputError
from ecosched.formats import units
from ecosched.formats.units import counted
from ecosched.reports.figures.rates import Cost, Rates
from ecosched.reports.sections.sources import basis_words
from ecosched.reports.sections.wording import Section, Table, percent, shown, signed

Document = dict[str, Any]
_DIVISIBLE = ("duration_s", "energy_kwh", "co2_g", "gpu_hours", "cost")
_SAME_GRID = 0.005


@dataclass(frozen=True)
class Variant:
    job: Document
    predicted: bool
    whole: dict[str, float | None]
    counts: dict[str, float | None]  # of epochs and steps
    methods: dict[str, str]

    @classmethod
    def of(cls, job: Document, rates: Rates, cost: Cost | None, from_pilot: bool) -> "Variant":
        """From a job's JSON, which is also all that `estimate` leaves behind."""
        predicted = from_pilot or not job["actual"]
        if not (figures := job["predicted" if predicted else "actual"]):
            raise InputError(
                f"Job {job['id']} has no {'estimate' if from_pilot else 'figures'} to compare.",
                f"`ecosched show {job['id']}` says where it stands.",
            )
        seen = (job["pilot"] if predicted else job["actual"]) or {}
        work = seen.get("work") or {}
        gpu_hours = figures.get("gpu_hours")
        if predicted:
            gpu_hours = job["gpus"] * figures["duration_s"] / units.HOUR_S
            cost = Cost(_planned_electricity(job, rates), rates.gpu_cost(gpu_hours))
        whole = {key: _number(figures[key]) for key in _DIVISIBLE[:3]}
        whole |= {"gpu_hours": _number(gpu_hours), "cost": cost.total if cost else None}
        whole |= {k: _number(seen.get(k)) for k in ("peak_memory_bytes", "peak_gpu_memory_bytes")}
        prefix = "total_" * predicted
        counts = {unit: _number(work.get(f"{prefix}{unit}s")) for unit in ("epoch", "step")}
        methods = {name: part["method"] for name, part in seen.get("components", {}).items()}
        return cls(job, predicted, whole, counts, methods)

    def per(self, unit: str) -> dict[str, float | None] | None:
        if not (count := self.counts[unit]):
            return None
        return {k: None if (v := self.whole[k]) is None else v / count for k in _DIVISIBLE}

    @property
    def g_per_kwh(self) -> float | None:
        co2_g, energy_kwh = self.whole["co2_g"], self.whole["energy_kwh"]
        return co2_g / energy_kwh if co2_g is not None and energy_kwh else None

    @property
    def partial(self) -> bool:
        return not self.predicted and bool(self.job["actual"]["partial"])

    def describe(self) -> str:
        how = "as far as it ran" if self.partial else "as it ran"
        if self.predicted:
            how = "predicted from its pilot" if self.job["pilot"] else "predicted"
        work = [counted(round(count, 2), unit) for unit, count in self.counts.items() if count]
        name = f"job {self.job['id']}, " if self.job["id"] is not None else ""
        return f"{name}{self.job['name']}: {', '.join([how, *work])}"


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _planned_electricity(job: Document, rates: Rates) -> float | None:
    def moment(text: str) -> float:
        return datetime.fromisoformat(text).timestamp()

    start = moment(job["planned_start"] or job["submitted_at"])
    spans = [(moment(a), moment(b)) for a, b in job["segments"] or ()]
    spans = spans or [(start, start + job["predicted"]["duration_s"])]
    if not (prices := rates.prices(spans[0][0], spans[-1][1])):
        return None
    seconds = [max(end - start, 1e-9) for start, end in spans]
    mean = sum(prices.mean(*span) * s for span, s in zip(spans, seconds, strict=True)) / sum(
        seconds
    )
    return float(job["predicted"]["energy_kwh"]) * mean


def _change_pct(a: float | None, b: float | None) -> float | None:
    return 100 * (b / a - 1) if a and b is not None else None


def co2_difference(a: Variant, b: Variant) -> dict[str, float] | None:
    """B less A, in grams: from its energy, as if on A's grid; and from the grid."""
    if a.g_per_kwh is None or b.g_per_kwh is None:
        return None
    total = (b.whole["co2_g"] or 0) - (a.whole["co2_g"] or 0)
    grid = (b.whole["energy_kwh"] or 0) * (b.g_per_kwh - a.g_per_kwh)
    return {"total": total, "energy": total - grid, "grid": grid}


def _grid_remarks(a: Variant, b: Variant) -> list[str]:
    if not (split := co2_difference(a, b)) or a.g_per_kwh is None or b.g_per_kwh is None:
        return []
    if abs(b.g_per_kwh - a.g_per_kwh) <= _SAME_GRID * a.g_per_kwh:
        return [f"Both are priced at {a.g_per_kwh:,.0f} g/kWh, so CO2 follows energy."]
    mostly = abs(split["grid"]) > abs(split["energy"])
    on_one_grid = shown(_change_pct(a.whole["energy_kwh"], b.whole["energy_kwh"]), percent)
    return [
        f"{'Most' if mostly else 'Part'} of the difference in CO2 comes from the grid, not the "
        f"code: A is priced at {a.g_per_kwh:,.0f} g/kWh and B at {b.g_per_kwh:,.0f}. The grid "
        f"accounts for {signed(split['grid'], units.mass)} and energy for "
        f"{signed(split['energy'], units.mass)}. On one grid, the change would be {on_one_grid}."
    ]


def remarks(a: Variant, b: Variant) -> list[str]:
    found = _grid_remarks(a, b)
    bases = [basis_words(v.job["intensity"]["basis"] or "unstated") for v in (a, b)]
    if bases[0] != bases[1]:
        found.append(f"Their intensities count different things: {bases[0]}, and {bases[1]}.")
    if a.job["pue"] != b.job["pue"]:
        found.append(f"Their energy includes different PUEs: {a.job['pue']} and {b.job['pue']}.")
    bounds = [
        f"The figures of {letter} are only {words}, so the real change may be very different."
        for letter, variant in (("A", a), ("B", b))
        for key, words in (("at_least", "a lower bound"), ("at_most", "an upper bound"))
        if variant.predicted and variant.job["predicted"].get(key)
    ]
    found += bounds
    if a.predicted and b.predicted:
        (low_a, high_a), (low_b, high_b) = (v.job["predicted"]["energy_range_kwh"] for v in (a, b))
        if max(low_a, low_b) < min(high_a, high_b):
            found.append("Their ranges for energy overlap, so the runs may rank otherwise.")
        elif not bounds:
            found.append("Their ranges for energy do not overlap.")
    elif a.predicted or b.predicted:
        found.append("One is a prediction and the other a run. --pilots compares two predictions.")
    if a.partial or b.partial:
        found.append("A run that did not finish is not a whole job: compare by epoch or step.")
    if any(a.methods[name] != b.methods[name] for name in a.methods.keys() & b.methods.keys()):
        found.append("Their energy was found by different methods; `ecosched report` has them.")
    elif modelled := [name.upper() for name, how in a.methods.items() if how == "modelled"]:
        found.append(f"Energy is modelled, not measured, for: {', '.join(modelled)}.")
    if not any(a.counts[unit] and b.counts[unit] for unit in a.counts):
        found.append("They have no count of epochs or steps in common, so only wholes compare.")
    return found


def _sides(a: Variant, b: Variant) -> dict[str, list[dict[str, float | None] | None]]:
    per_unit = {f"per_{unit}": [a.per(unit), b.per(unit)] for unit in a.counts}
    return {"whole": [a.whole, b.whole], **per_unit}


def sections(a: Variant, b: Variant, rates: Rates) -> list[Section]:
    formats: dict[str, tuple[str, Callable[[float], str]]] = {
        "duration_s": ("Time", units.duration),
        "energy_kwh": ("Energy", units.energy),
        "co2_g": ("CO2", units.mass),
        "gpu_hours": ("GPU-hours", units.number),
        "peak_memory_bytes": ("Peak RAM", units.size),
        "peak_gpu_memory_bytes": ("Peak GPU memory", units.size),
        "cost": ("Cost", rates.money),
    }
    found = [Section("variants", "", facts=[("A", a.describe()), ("B", b.describe())])]
    for key, (one, other) in _sides(a, b).items():
        if one and other:
            rows = [
                [label, shown(x, text), shown(y, text), shown(_change_pct(x, y), percent)]
                for name, (label, text) in formats.items()
                for x, y in [(one.get(name), other.get(name))]
                if x or y
            ]
            title = "The whole job" if key == "whole" else key.replace("_", " ").capitalize()
            found.append(Section(key, title, Table(["", "A", "B", "Change"], rows)))
    notes = remarks(a, b)
    if a.whole["cost"] is None and b.whole["cost"] is None:
        notes.append("For costs, set electricity_price or gpu_hour_price with `ecosched config`.")
    return [*found, Section("remarks", "Notes", remarks=notes)]


def document(a: Variant, b: Variant, rates: Rates) -> Document:
    sides = _sides(a, b)
    described = {
        letter: {
            "id": variant.job["id"],
            "name": variant.job["name"],
            "figures": "predicted" if variant.predicted else "actual",
            "partial": variant.partial,
            "epochs": variant.counts["epoch"],
            "steps": variant.counts["step"],
            "g_per_kwh": variant.g_per_kwh,
            **{key: pair[index] for key, pair in sides.items()},
        }
        for index, (letter, variant) in enumerate({"a": a, "b": b}.items())
    }
    changes = {
        key: {name: _change_pct(one[name], other[name]) for name in one} if one and other else None
        for key, (one, other) in sides.items()
    }
    return described | {
        "change_pct": changes,
        "co2_difference_g": co2_difference(a, b),
        "currency": rates.config.currency,
        "notes": remarks(a, b),
    }
