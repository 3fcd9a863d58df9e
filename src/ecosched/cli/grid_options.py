"""The options that choose the grid's figures."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import click

from ecosched.cli.decorating import together
from ecosched.errors import InputError
from ecosched.formats.tables.hints import CHOICES, FileHints
from ecosched.system.home import Home

if TYPE_CHECKING:
    from ecosched.config import Config
    from ecosched.data.choice import GridSpec
    from ecosched.data.grid import Grid

_HINTS = {
    "column": ("NAME", "The file's column of intensities, by name or number."),
    "time-column": ("NAME", "Its column of times."),
    "timezone": ("ZONE", "The zone of times that name none. Default: UTC."),
    "dates": ("ORDER", "day-first or month-first."),
    "decimal": ("MARK", "point or comma."),
    "unit": ("UNIT", "Such as lb/MWh, where the header does not say."),
    "duplicates": ("KEEP", "first, last or mean, where a time has several rows."),
    "where": ("TEXT", "Read only the rows that have this cell, such as DE."),
}

file_hints = together(
    *(
        click.option(
            f"--intensity-{name}",
            metavar=metavar,
            type=click.Choice(CHOICES[name], case_sensitive=False) if name in CHOICES else str,
            help=words,
        )
        for name, (metavar, words) in _HINTS.items()
    )
)

declare = together(
    click.option(
        "--region",
        metavar="R",
        multiple=True,
        help="Zone, country, state or cloud region, by code or name; by-ip looks it up.",
    ),
    click.option("--service", metavar="NAME", help="Pin a grid service, or none. Default: auto."),
    click.option("--offline", is_flag=True, help="Use no grid service."),
    click.option(
        "--intensity",
        metavar="FILE_OR_NUMBER",
        help="A time,intensity CSV, or a constant in g/kWh.",
    ),
    file_hints,
)


@dataclass(frozen=True)
class GridOptions:
    """As typed. An option beats the environment, which beats the config."""

    region: str | None = None
    intensity: str | None = None
    service: str | None = None
    offline: bool = False
    hints: FileHints | None = None
    more_regions: tuple[str, ...] = ()

    @classmethod
    def take(cls, typed: dict[str, Any]) -> "GridOptions":
        """Remove these options from a command's keyword arguments."""
        given = typed.pop("region", None)
        regions = (given,) if isinstance(given, str) else given or (None,)
        hints = {f.name: typed.pop(f"intensity_{f.name}", None) for f in fields(FileHints)}
        plain = {key: typed.pop(key) for key in ("intensity", "service", "offline") if key in typed}
        return cls(regions[0], **plain, hints=FileHints(**hints), more_regions=regions[1:])

    def file_hints(self) -> FileHints:
        return self.hints or FileHints()

    def _wishes(self) -> "GridSpec":
        from ecosched.data.choice import GridSpec

        return GridSpec(self.region, self.intensity, self.service, self.offline, self.file_hints())

    def pick(self, config: "Config") -> "Grid":
        """This may ask a grid service, for a few seconds at most."""
        from ecosched.data.choice import pick_grid

        if self.more_regions:
            raise InputError(
                "--region was given more than once.",
                "Give one. `ecosched estimate` takes several, and compares them.",
            )
        return pick_grid(self._wishes(), config, Home.find())

    def pick_all(self, config: "Config") -> "list[Grid]":
        """One for each --region."""
        from ecosched.data.choice import pick_grids

        if self.region is None or not self.more_regions:
            return [self.pick(config)]
        return pick_grids((self.region, *self.more_regions), self._wishes(), config, Home.find())


def pue(text: str | None, grid: "Grid", config: "Config") -> float:
    """The option, else a cloud region's own, else the config's."""
    from ecosched.config import PARSERS

    return (grid.source.pue or config.pue) if text is None else float(PARSERS["pue"](text, "--pue"))
