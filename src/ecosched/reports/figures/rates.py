"""Figures that rest on the user's own rates: money, and the SCI score. Also the equivalents."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ecosched.config import Config
from ecosched.data.series import Series
from ecosched.formats import hours, numbers, units
from ecosched.formats.times import zone_named
from ecosched.reports.figures.view import JobView, known_sum
from ecosched.scheduler.accounting.samples import Trace

# Both from Green Algorithms; the car is Europe's average.
_CAR_G_PER_KM = 175.0
_TREE_G_PER_MONTH = 917.0
_COSTED_SAMPLES = 2000


def equivalents(co2_g: float) -> dict[str, float]:
    return {"car_km": co2_g / _CAR_G_PER_KM, "tree_months": co2_g / _TREE_G_PER_MONTH}


def equivalents_text(co2_g: float) -> str:
    car_km, tree_months = equivalents(co2_g).values()
    unit_km, unit = units.unit_for(car_km, ((1.0, "km"), (1e-3, "m"), (1e-6, "mm")))
    spans = ((1.0, "months"), (1 / 30, "days"), (1 / 720, "hours"), (1 / 43200, "minutes"))
    unit_months, span = units.unit_for(tree_months, (*spans, (1 / 2592000, "seconds")))
    return (
        f"{units.number(car_km / unit_km)} {unit} by car, or "
        f"{units.number(tree_months / unit_months)} tree-{span}"
    )


@dataclass(frozen=True)
class Cost:
    electricity: float | None
    gpus: float | None

    @property
    def total(self) -> float | None:
        return known_sum((self.electricity, self.gpus))


@dataclass(frozen=True)
class Sci:
    """(E x I + M) for one run, as the Software Carbon Intensity specification defines it."""

    operational_g: float
    embodied_g: float

    @property
    def per_run_g(self) -> float:
        return self.operational_g + self.embodied_g


@lru_cache(maxsize=16)
def _tariff(text: str, zone_name: str | None) -> hours.Tariff:
    return hours.parse_tariff(text, "electricity_price", zone_named(zone_name))


@dataclass(frozen=True)
class Rates:
    config: Config

    def money(self, amount: float) -> str:
        digits = f"{amount:,.2f}" if abs(amount) >= 1 else units.number(amount)
        return f"{digits} {self.config.currency or ''}".rstrip()

    def prices(self, start: float, end: float, zone_name: str | None = None) -> Series | None:
        text = self.config.electricity_price
        return Series(*_tariff(text, zone_name).steps(start, end)) if text else None

    def gpu_cost(self, gpu_hours: float) -> float | None:
        price = self.config.gpu_hour_price
        return None if price is None else price * gpu_hours

    def cost(self, view: JobView, record: Trace | None = None) -> Cost | None:
        """Of the run. Without its samples, its energy is spread evenly over its time."""
        usage, job, electricity = view.actual, view.job, None
        if not usage:
            return None
        start, end = usage.started_at, usage.started_at + usage.duration_s + usage.paused_s
        if prices := self.prices(start, max(end, job.finished_at or 0), job.captured.time_zone):
            varies = len(prices.g_per_kwh) > 1
            if varies and view.folder and not record:
                record = Trace.of(view.folder.run(), job.pue, _COSTED_SAMPLES)
            if varies and record and record.intervals:
                electricity = record.priced(prices)
            else:
                electricity = usage.energy_kwh * prices.mean(start, end)
        cost = Cost(electricity, self.gpu_cost(view.gpu_hours or 0))
        return None if cost.total is None else cost

    def cost_document(self, cost: Cost | None) -> dict[str, Any] | None:
        if not cost:
            return None
        return vars(cost) | {"total": cost.total, "currency": self.config.currency}

    def sci(self, view: JobView) -> Sci | None:
        """None without the embodied emissions: the rest alone is not an SCI score."""
        config, usage = self.config, view.actual
        if not (config.embodied_co2 and usage and usage.co2_g is not None):
            return None
        time_share = (usage.duration_s + usage.paused_s) / (config.lifetime_years * units.YEAR_S)
        whole_g = numbers.parse_grams(config.embodied_co2, "embodied_co2")
        return Sci(usage.co2_g, whole_g * time_share * config.resource_share)

    def sci_document(self, sci: Sci | None) -> dict[str, Any] | None:
        return vars(sci) | {"per_run_g": sci.per_run_g, "basis": self.sci_basis()} if sci else None

    def sci_basis(self) -> str:
        config = self.config
        whole = units.mass(numbers.parse_grams(config.embodied_co2 or "", "embodied_co2"))
        return (
            f"{whole} over {units.counted(config.lifetime_years, 'year')}, with "
            f"{100 * config.resource_share:g}% of the hardware reserved"
        )

    def sci_text(self, sci: Sci) -> str:
        return (
            f"{units.mass(sci.per_run_g)} CO2 per run: {units.mass(sci.operational_g)} from "
            f"electricity and {units.mass(sci.embodied_g)} embodied ({self.sci_basis()})"
        )
