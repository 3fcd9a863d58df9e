"""The options that choose the grid's figures."""

import os
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import click

from ecosched.cli.decorating import together

if TYPE_CHECKING:
    from ecosched.config import Config
    from ecosched.data.grid import Grid

declare = together(
    click.option("--region", metavar="R", help="Grid zone or country, by code or name."),
    click.option(
        "--intensity",
        metavar="FILE_OR_NUMBER",
        help="A time,intensity CSV, or a constant in g/kWh.",
    ),
    click.option("--offline", is_flag=True, expose_value=False, help="Use no grid service."),
)


@dataclass(frozen=True)
class GridOptions:
    """As typed. An option beats the environment, which beats the config."""

    region: str | None = None
    intensity: str | None = None

    @classmethod
    def take(cls, typed: dict[str, Any]) -> "GridOptions":
        """Remove these options from a command's keyword arguments."""
        return cls(**{f.name: typed.pop(f.name) for f in fields(cls) if f.name in typed})

    def pick(self, config: "Config") -> "Grid":
        from ecosched import times
        from ecosched.data.grid import choose_grid

        region, intensity = self.region, self.intensity
        if region is None:
            region = os.environ.get("ECOSCHED_REGION") or None
        if region is None:
            region = config.region
            intensity = config.intensity if intensity is None else intensity
        return choose_grid(region, intensity, str(times.local_zone()))
