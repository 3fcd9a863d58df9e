"""`regions`."""

from typing import TYPE_CHECKING, Any

import click

from ecosched.cli import options
from ecosched.cli.options import print_json
from ecosched.cli.setup import revive_quietly

if TYPE_CHECKING:
    from ecosched.data.regions import Region

_KEYS = ("code", "name", "g_per_kwh", "hourly", "kind", "zone", "basis", "publisher", "year", "pue")
_FEW = 8  # results that each get a pointer to zones with hourly data


def _document(region: "Region", rank: int) -> dict[str, Any]:
    from ecosched.data.regions import hourly_zones_in

    zones = [zone.code for zone in hourly_zones_in(region)]
    return {key: getattr(region, key) for key in _KEYS} | {"rank": rank, "hourly_zones": zones}


def _table(ranked: "list[Region]") -> str:
    from ecosched.reports.render import terminal
    from ecosched.reports.sections import sources

    with_pue = any(region.pue for region in ranked)
    rows = [
        [r.code, r.name, f"{r.g_per_kwh:.0f}", "yes" if r.hourly else "no"]
        + [f"{r.pue:g}" if r.pue else ""] * with_pue
        for r in ranked
    ]
    header = ["Code", "Name", "g/kWh", "By hour"] + ["PUE"] * with_pue
    publishers = ", ".join(sorted({region.publisher for region in ranked}))
    title = f"Basis: {sources.basis_words(ranked[0].basis)} ({publishers})"
    return f"{title}\n{terminal.table(header, rows, may_wrap=1)}"


@click.command()
@click.argument("query", nargs=-1)
@click.option("--hourly", is_flag=True, help="Only those with time-of-day averages.")
@click.option("--top", type=click.IntRange(1), metavar="N", help="The N cleanest of each basis.")
@options.as_json
def regions(query: tuple[str, ...], hourly: bool, top: int | None, as_json: bool) -> None:
    """Search the regions, and rank them within each basis.

    \b
    Examples:
      ecosched regions california
      ecosched regions aws: --top 5
    """
    from ecosched.data import regions as known
    from ecosched.data.choice import hourly_hint
    from ecosched.data.sources import BASIS_WORDS
    from ecosched.reports.render import terminal

    revive_quietly()
    found = [r for r in known.search(" ".join(query)) if r.hourly or not hourly]
    found.sort(key=lambda region: region.g_per_kwh)
    groups = [[r for r in found if r.basis == basis][:top] for basis in BASIS_WORDS]
    groups = [ranked for ranked in groups if ranked]
    if as_json:
        listed = [_document(r, rank) for ranked in groups for rank, r in enumerate(ranked, 1)]
        return print_json({"regions": listed})
    if not groups:
        return click.echo("No region matches. `ecosched regions` lists them all.")
    click.echo("\n\n".join(map(_table, groups)))
    for region in found if len(found) <= _FEW else []:
        for note in hourly_hint(region):
            click.echo(terminal.paragraph(note, "Note: ", 2))
