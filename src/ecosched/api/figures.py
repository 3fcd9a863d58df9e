"""What a job or a tracked block shows a program. Energy and CO2 include PUE; unknown is None."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ecosched.formats import units

if TYPE_CHECKING:
    from ecosched.scheduler.jobs.records import Estimate, Prediction


@dataclass(frozen=True)
class Figures:
    duration_s: float
    energy_kwh: float
    co2_g: float | None

    def __str__(self) -> str:
        co2 = "unknown" if self.co2_g is None else units.mass(self.co2_g)
        return f"{units.duration(self.duration_s)}, {units.energy(self.energy_kwh)}, {co2} CO2"

    def since(self, earlier: "Figures") -> "Figures":
        known = self.co2_g is not None and earlier.co2_g is not None
        return Figures(
            self.duration_s - earlier.duration_s,
            self.energy_kwh - earlier.energy_kwh,
            (self.co2_g or 0) - (earlier.co2_g or 0) if known else None,
        )


@dataclass(frozen=True)
class Actual(Figures):
    cpu_s: float
    methods: dict[str, str]  # by component: measured, apportioned or modelled


@dataclass(frozen=True)
class Predicted(Figures):
    duration_range_s: tuple[float, float]
    energy_range_kwh: tuple[float, float]
    co2_range_g: tuple[float, float] | None = None
    at_least: bool = False
    at_most: bool = False

    @classmethod
    def of(cls, estimate: "Estimate", priced: "Prediction | None") -> "Predicted":
        likely = estimate.duration_s, estimate.energy_kwh, priced.co2_g if priced else None
        ranges = estimate.duration_range_s, estimate.energy_range_kwh
        bounds = estimate.at_least, estimate.at_most
        return cls(*likely, *ranges, priced.co2_range_g if priced else None, *bounds)
