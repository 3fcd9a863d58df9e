"""`grid`, `regions`, `weather` and `backtest`."""

import os
from typing import Any

import click

from ecosched.api import grids
from ecosched.api.grids import BacktestSpec, ChartSpec
from ecosched.cli import console
from ecosched.cli.console import print_json, session
from ecosched.data import regions as known
from ecosched.data.choice import hourly_hint
from ecosched.data.sources import BASIS_WORDS, GridSpec
from ecosched.data.weather import suggestion
from ecosched.formats.options import built
from ecosched.formats.times import iso
from ecosched.reports.render import backtest as replay
from ecosched.reports.render.grids import hours_text, region_document, region_table
from ecosched.reports.render.terminal import paragraph
from ecosched.reports.sections.sources import grid_document

_FEW = 8  # regions that each get a pointer to zones with hourly data


@click.command()
@console.options(ChartSpec)
@console.as_json
def grid(as_json: bool, **given: Any) -> None:
    """Chart the coming hours' intensity, and the best window.

    \b
    Example:
      ecosched grid --region DE --hours 48 --duration 4h
    """
    here = session(needs_queue=False)
    chart = grids.chart(here, built(ChartSpec, given))
    if not as_json:
        click.echo(hours_text(*chart))
        return console.warn([], suggestion(chart.source, here.home.grid, here.settings()))
    start, end = chart.best_window
    best = {"start": iso(start), "end": iso(end), "g_per_kwh": chart.series.mean(start, end)}
    print_json(grid_document(chart.source, chart.series) | {"best_window": best})


@click.command()
@click.argument("query", nargs=-1)
@click.option("--hourly", is_flag=True, help="Only those with time-of-day averages.")
@click.option("--top", type=click.IntRange(1), metavar="N", help="The N cleanest of each basis.")
@console.as_json
def regions(query: tuple[str, ...], hourly: bool, top: int | None, as_json: bool) -> None:
    """Search the regions, and rank them within each basis.

    \b
    Examples:
      ecosched regions california
      ecosched regions aws: --top 5
    """
    session(needs_queue=False)
    found = [r for r in known.search(" ".join(query)) if r.hourly or not hourly]
    found.sort(key=lambda region: region.g_per_kwh)
    groups = list(filter(None, ([r for r in found if r.basis == b][:top] for b in BASIS_WORDS)))
    if as_json:
        listed = [region_document(r, n) for ranked in groups for n, r in enumerate(ranked, 1)]
        return print_json({"regions": listed})
    if not groups:
        return click.echo("No region matches. `ecosched regions` lists them all.")
    click.echo("\n\n".join(map(region_table, groups)))
    for note in (note for region in found for note in hourly_hint(region) if len(found) <= _FEW):
        click.echo(paragraph(note, "Note: ", 2))


@click.command()
@click.argument("change", type=click.Choice(["on", "off", "status"]), default="status")
@click.option("--region", metavar="R", help="The region to report on. Default: yours.")
@console.as_json
def weather(change: str, region: str | None, as_json: bool) -> None:
    """Show whether forecasts use the weather, or turn that on or off.

    It comes from Open-Meteo, whose free service is for non-commercial use only.

    \b
    Example:
      ecosched weather on
    """
    turn_on = None if change == "status" else change == "on"
    spec = GridSpec((region,) if region else ())
    status = grids.weather_status(session(needs_queue=False), turn_on, spec)
    if as_json:
        is_on, zone, standing, terms = status
        return print_json({"weather": is_on, "zone": zone, "status": standing, "terms": terms})
    click.echo(paragraph(f"Weather is {'on' if status.is_on else 'off'}. {status.standing}"))
    if change != "off":
        click.echo(paragraph(status.terms, "Terms: "))


@click.command()
@console.options(BacktestSpec)
@console.as_json
def backtest(as_json: bool, **given: Any) -> None:
    """Replay the planner over history, and show what it saves.

    \b
    Example:
      ecosched backtest --intensity history.csv --jobs jobs.csv --gpus 8
    """
    spec = built(BacktestSpec, given)
    result, basis, notes = grids.backtest(session(needs_queue=False), spec)
    if as_json:
        return print_json(replay.document(result, basis, notes))
    click.echo(replay.text(result, os.path.basename(spec.history or ""), basis, notes))
