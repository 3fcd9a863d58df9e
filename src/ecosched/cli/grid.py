"""`grid`."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from ecosched.cli import grid_options, options
from ecosched.cli.options import print_json
from ecosched.cli.setup import revive_quietly
from ecosched.errors import InputError
from ecosched.formats import units

if TYPE_CHECKING:
    from ecosched.data.grid import Grid
    from ecosched.data.series import Series

_USUAL_WINDOW_S = units.HOUR_S


def _span(chosen: "Grid", start: float | None, span_s: float, now: float) -> tuple[float, float]:
    """A span that starts in a file ends with it. After a file that has ended comes our forecast."""
    from ecosched.formats.times import iso

    rows = chosen.history.known if chosen.history else chosen.rows
    if start is None:
        start = max(now, rows.start) if rows else now
    if not rows or (chosen.history and start >= rows.end):
        return start, start + span_s
    first, last = max(start, rows.start), min(start + span_s, rows.end)
    if first >= last:
        raise InputError(
            f"The file runs from {iso(rows.start)} to {iso(rows.end)}.",
            "Give a --from within that.",
        )
    return first, last


def _best_window(
    series: "Series", start: float, end: float, duration_s: float | None
) -> tuple[float, float]:
    from ecosched.scheduler.planning.curve import cleanest_start

    if duration_s and duration_s > end - start:
        raise InputError(
            f"--duration is longer than the {units.duration(end - start)} shown.",
            "Give a shorter one, or more --hours.",
        )
    if not duration_s:  # a chart of a few short slots gets its cleanest slot
        shortest_s = min(last - first for first, last, _ in series.slots())
        roomy = end - start >= 2 * _USUAL_WINDOW_S
        duration_s = _USUAL_WINDOW_S if roomy else min(shortest_s, end - start)
    first = cleanest_start(series, duration_s, [(start, end - duration_s)])
    return first, first + duration_s


def _chart_lines(
    chosen: "Grid", series: "Series", span: tuple[float, float], window: tuple[float, float]
) -> list[str]:
    from ecosched.formats.times import clock
    from ecosched.reports.render import terminal
    from ecosched.reports.render.terminal import chart
    from ecosched.reports.sections import sources

    dirtiest = max(series.slots(), key=lambda slot: slot[2])
    length, mean = units.duration(window[1] - window[0]), units.number(series.mean(*window))
    lines = [
        *("", chart(series, *span, window), ""),
        terminal.field("Cleanest", f"{mean} g/kWh for {length} from {clock(window[0])}"),
        terminal.field("Dirtiest", f"{units.number(dirtiest[2])} g/kWh from {clock(dirtiest[0])}"),
    ]
    origins = sources.origin_lines(chosen.source, series)
    return lines + ([terminal.field("Figures", "; ".join(origins))] if origins else [])


@click.command()
@click.option("--from", "start_text", metavar="WHEN", help="The first moment. Default: now.")
@click.option("--hours", "hours_text", default="24", metavar="N", help="How many. Default: 24.")
@click.option("--duration", metavar="D", help="The length of the window to mark. Default: 1h.")
@grid_options.declare
@options.as_json
def grid(
    start_text: str | None, hours_text: str, duration: str | None, as_json: bool, **typed: Any
) -> None:
    """Chart the coming hours' intensity, and the best window.

    \b
    Example:
      ecosched grid --region DE --hours 48 --duration 4h
    """
    from ecosched import config
    from ecosched.cli import arguments
    from ecosched.data import choice
    from ecosched.formats import times
    from ecosched.formats.numbers import parse_number
    from ecosched.reports.render import terminal
    from ecosched.reports.render.terminal import remarks
    from ecosched.reports.sections import sources
    from ecosched.system.home import Home

    revive_quietly()
    asked_start = arguments.when(start_text, "--from", time.time())
    span_s = parse_number(hours_text, "--hours", 0.001, 100_000) * units.HOUR_S
    duration_s = arguments.span_s(duration, "--duration")
    wishes, settings = grid_options.GridOptions.take(typed), config.load(Home.find().config)
    chosen = wishes.pick(settings)
    start, end = _span(chosen, asked_start, span_s, time.time())
    notes = list(chosen.source.notes)
    if asked_start is not None:
        access = choice.access_for(settings, wishes.offline)
        notes += choice.fetch_history(chosen, start, end, access)
    elif chosen.history:
        notes.append(f"--from {times.iso(chosen.history.known.start)} charts the file's own rows.")
    source = replace(chosen.source, notes=notes)
    series = (chosen.history or chosen).series(start, end)
    window = _best_window(series, start, end, duration_s)
    if as_json:
        first, last = map(times.iso, window)
        best = {"start": first, "end": last, "g_per_kwh": series.mean(*window)}
        return print_json(sources.grid_document(source, series) | {"best_window": best})
    lines = [terminal.paragraph(sources.grid_line(source))]
    if source.flat_g_per_kwh is not None:
        lines.append(terminal.field("Always", f"{units.number(series.g_per_kwh[0])} g/kWh"))
    else:
        lines += _chart_lines(chosen, series, (start, end), window)
    click.echo("\n".join(lines + remarks([], notes)))
