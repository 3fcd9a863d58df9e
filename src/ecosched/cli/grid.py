"""`grid`."""

import time
from typing import Any

import click

from ecosched import units
from ecosched.cli import grid_options, options
from ecosched.cli.options import print_json
from ecosched.cli.setup import revive_quietly


@click.command()
@grid_options.declare
@click.option("--from", "start_text", metavar="WHEN", help="The first moment. Default: now.")
@click.option("--hours", "hours_text", default="24", metavar="N", help="How many. Default: 24.")
@options.as_json
def grid(
    start_text: str | None,
    hours_text: str,
    as_json: bool,
    **typed: Any,
) -> None:
    """Chart the grid's carbon intensity over the coming hours.

    \b
    Example:
      ecosched grid --region DE --hours 48
    """
    from ecosched import config, times
    from ecosched.cli import arguments
    from ecosched.errors import InputError
    from ecosched.home import Home
    from ecosched.reports import layout, sources, text
    from ecosched.reports.chart import chart

    revive_quietly()
    chosen = grid_options.GridOptions.take(typed).pick(config.load(Home.find().config))
    now, rows = time.time(), chosen.rows
    start = arguments.when(start_text, "--from", now)
    if start is None:
        start = now if not rows or rows.start <= now < rows.end else rows.start
    end = start + config.parse_number(hours_text, "--hours", 0.001, 100_000) * units.HOUR_S
    if rows:
        start, end = max(start, rows.start), min(end, rows.end)
        if start >= end:
            raise InputError(
                f"The file runs from {times.iso(rows.start)} to {times.iso(rows.end)}.",
                "Give a --from within that.",
            )
    series = chosen.series(start, end)
    if as_json:
        return print_json(sources.grid_document(chosen.source, series))
    lines = [layout.paragraph(sources.grid_line(chosen.source))]
    if chosen.source.flat_g_per_kwh is not None:
        lines.append(layout.field("Always", f"{units.number(series.g_per_kwh[0])} g/kWh"))
    else:
        cleanest = min(series.slots(), key=lambda slot: slot[2])
        dirtiest = max(series.slots(), key=lambda slot: slot[2])
        lines += ["", chart(series, start, end, cleanest[:2]), ""]
        for label, (at, _, value) in (("Cleanest", cleanest), ("Dirtiest", dirtiest)):
            lines.append(
                layout.field(label, f"{units.number(value)} g/kWh from {layout.clock(at)}")
            )
    click.echo("\n".join(lines + text.remarks([], chosen.source.notes)))
