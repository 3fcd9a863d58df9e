"""The CSV histories of CodeCarbon and eco2AI. Both write local times, and s, kWh and kg."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ecosched.data import regions
from ecosched.data.sources import Source
from ecosched.errors import InputError
from ecosched.formats.tables.cells import MISSING, NUMBER
from ecosched.formats.tables.reader import Layout
from ecosched.formats.tables.table import Table
from ecosched.formats.times import local_zone
from ecosched.scheduler.accounting.histories import runs
from ecosched.scheduler.accounting.histories.runs import COUNT, GRAMS, KWH, SECONDS
from ecosched.scheduler.jobs.job import Job
from ecosched.scheduler.jobs.records import Component, Usage, Work
from ecosched.scheduler.jobs.spec import JobSpec

_PARTS = ("cpu", "gpu", "ram")
_NEEDED = ("time", "duration", "energy", "emissions")
_MODES = ("machine", "process")


def _fit(cells: list[str], table: Table) -> list[str]:
    """Some versions of CodeCarbon drop a row's empty cells. Its sum shows how far it is sound."""
    at, surplus = table.columns, len(cells) - len(table.header)
    last = max(at[name] for name in _NEEDED)
    mode = next((n for n in range(last + 1, len(cells)) if cells[n] in _MODES), None)
    whole = surplus >= 0 and not any(cells[len(table.header) :])
    if mode == at.get("mode", -1) or (whole and (mode is None or "mode" not in at)):
        return cells
    if surplus < 0 and len(cells) <= last + 1:
        return []
    gap = at.get("experiment", len(cells))
    for row in cells, [*cells[:gap], "", *cells[gap:]]:
        if all(at.get(part, math.inf) < len(row) for part in _PARTS):
            *parts, total = (KWH.value(row[at[name]] or "0") for name in (*_PARTS, "energy"))
            sound = math.isclose(sum(parts), total, rel_tol=0.02)
        else:
            figures = (row[at[name]] for name in _NEEDED[1:])
            sound = all(map(NUMBER.fullmatch, figures)) and (
                surplus < 0 or not NUMBER.fullmatch(row[last + 1])
            )
        if sound:
            moved = {at.get(name) for name in ("gpus", "pue", "gpu_names")}
            return ["" if n > last and n in moved else cell for n, cell in enumerate(row)]
    if surplus > 0:
        raise InputError("has more cells than the header.", "Quote any that holds the separator.")
    return []


CODECARBON = Layout(
    {
        "time": "timestamp",
        "duration": "duration",
        "energy": "energyconsumed",
        "emissions": "emissions",
        "id": "runid",
        "experiment": "experimentid",
        "project": "projectname",
        "name": "taskname",
        **{part: f"{part}energy" for part in _PARTS},
        "country": "countryisocode",
        "gpus": "gpucount",
        "mode": "trackingmode",
        "pue": "pue",
    },
    _NEEDED,
    "CodeCarbon's file has timestamp, duration, energy_consumed and emissions.",
    "CodeCarbon",
    _fit,
)
ECO2AI = Layout(
    {
        "time": "starttime",
        "duration": "duration",
        "energy": "powerconsumption",
        "emissions": "co2emissions",
        "id": "id",
        "project": "projectname",
        "name": "experimentdescription",
        "epoch": "epoch",
        "gpu_names": "gpuname",
        "country": "regioncountry",
    },
    _NEEDED,
    "eco2AI's file has start_time, duration(s), power_consumption(kWh) and CO2_emissions(kg).",
    "eco2AI",
    _fit,
)


KINDS = (CODECARBON.kind, ECO2AI.kind)


class _Piece(NamedTuple):
    tool: str
    run_id: str
    name: str
    project: str
    country: str
    epoch: str  # empty if the row is not of one epoch
    pue: float
    usage: Usage


def _pieces(table: Table) -> Iterator[_Piece]:
    needed = zip(*map(table.texts, _NEEDED[:3]), strict=True)
    filled = (MISSING.isdisjoint(map(str.lower, cells)) for cells in needed)
    table.keep(filled, "no time, duration or energy")
    tool, moments = table.kind, table.moments("time", usual=local_zone())
    seconds, kwh = table.numbers("duration", SECONDS), table.numbers("energy", KWH)
    grams = table.numbers("emissions", GRAMS, usual=1000)
    gpus, pue = (table.numbers(name, COUNT, needed=False) for name in ("gpus", "pue"))
    parts = {part: table.numbers(part, KWH, needed=False) for part in _PARTS}
    # The weakest claim, since neither tool records which figures came from a sensor.
    detail = f"{tool}'s figure, which may have been measured"
    notes = [f"These are {tool}'s figures, as imported. It does not record how a run ended."]
    texts = map(table.texts, ("id", "name", "project", "country", "epoch", "gpu_names"))
    for row, (run_id, name, project, country, epoch, models) in enumerate(zip(*texts, strict=True)):
        duration_s = seconds[row] or 0.0
        usage = Usage(
            moments[row] - duration_s * (tool == CODECARBON.kind),  # its timestamp is the end
            duration_s,
            0.0,
            kwh[row] or 0.0,
            {p: Component(each, "modelled", detail) for p in _PARTS if (each := parts[p][row])},
            grams[row],
            None,
            notes,
            gpus_used=int(gpus[row] or sum(map(int, re.findall(r"(\d{1,6}) device", models)))),
        )
        run_id = "" if run_id.lower() in MISSING else run_id.lower()
        run_id = run_id or f"{project or None} {name} {moments[row]:.0f}"
        epoch = epoch * bool(re.search(r"\d", epoch))
        yield _Piece(tool, run_id, name, project, country, epoch, pue[row] or 1.0, usage)


def _added(pieces: Sequence[_Piece]) -> Usage:
    """eco2AI writes a row for each epoch. One for the whole run holds the epochs in its time."""
    latest: dict[tuple[int, str], _Piece] = {}
    for piece in sorted(pieces, key=lambda piece: piece.usage.duration_s):
        latest[round(piece.usage.started_at), piece.epoch] = piece
    used, covered_to = [], -math.inf
    for _, piece in sorted(latest.items()):
        end = piece.usage.started_at + piece.usage.duration_s
        if end - piece.usage.duration_s / 2 >= covered_to:
            used.append(piece.usage)
            covered_to = covered_to if piece.epoch else end
    grams = [each.co2_g for each in used if each.co2_g is not None]
    epochs = sum(bool(epoch) for _, epoch in latest)
    return replace(
        used[0],
        duration_s=sum(each.duration_s for each in used),
        energy_kwh=sum(each.energy_kwh for each in used),
        co2_g=sum(grams) if len(grams) == len(used) else None,
        work=Work(epochs=epochs) if epochs else None,
    )


@cache
def _country(code: str) -> regions.Region | None:
    countries = (region for region in regions.all_regions().values() if region.kind == "country")
    return next((c for c in countries if code in (c.code, *c.other_names[:1])), None)


def jobs(tables: Sequence[Table]) -> Iterator[Job]:
    """A run's rows may be in several tables."""
    by_run = defaultdict(list)
    for piece in (piece for table in tables for piece in _pieces(table)):
        is_task = piece.tool == CODECARBON.kind and piece.name
        by_run[f"{piece.run_id} {piece.name}" if is_task else piece.run_id].append(piece)
    for identity, pieces in by_run.items():
        # CodeCarbon writes running totals at each flush, so its longest row is the run.
        last = max(pieces, key=lambda piece: piece.usage.duration_s)
        usage = last.usage if last.tool == CODECARBON.kind else _added(pieces)
        place = _country(last.country.partition("/")[0].strip().upper())
        code, name = (place.code, place.name) if place else (None, None)
        priced = usage.co2_g is not None and usage.energy_kwh
        g_per_kwh = (usage.co2_g or 0) / usage.energy_kwh if priced else None
        source = Source("constant", f"as priced by {last.tool}", None, code, name, g_per_kwh)
        spec = JobSpec(name=last.name or last.project or last.tool, project=last.project or None)
        whole = runs.PART_OF + runs.as_uuid(last.run_id).hex if identity != last.run_id else None
        job = runs.finished_job(identity, last.tool, spec, source, usage)
        yield replace(job, pue=last.pue, fingerprint=runs.NO_ID if " " in last.run_id else whole)
