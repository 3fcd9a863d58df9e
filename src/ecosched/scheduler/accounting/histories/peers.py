"""The CSV histories of CodeCarbon and eco2AI. Both write local times, and s, kWh and kg."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from operator import itemgetter

from ecosched.data import regions
from ecosched.errors import InputError
from ecosched.formats.tables.cells import MISSING, NUMBER
from ecosched.formats.tables.reader import Layout, as_written
from ecosched.formats.tables.sheets import Row
from ecosched.formats.tables.table import Record, Table
from ecosched.formats.times import local_zone
from ecosched.scheduler.accounting.histories import runs
from ecosched.scheduler.accounting.histories.runs import COUNT, GRAMS, KWH, SECONDS
from ecosched.scheduler.jobs.job import Job
from ecosched.scheduler.jobs.records import Component, Usage, Work
from ecosched.scheduler.jobs.spec import JobSpec

_PARTS = ("cpu_energy", "gpu_energy", "ram_energy")
_NEEDED = ("timestamp", "duration", "energy_consumed", "emissions")
_MODES = ("machine", "process")


def _fit(row: Row, table: Table) -> list[str]:
    """Some versions of CodeCarbon drop a row's empty cells. Its sum shows how far it is sound."""
    line, cells = row
    at, surplus = table.columns, len(cells) - len(table.header)
    last = max(at[name] for name in _NEEDED)
    mode = next((n for n in range(last + 1, len(cells)) if cells[n] in _MODES), None)
    whole = surplus >= 0 and not any(cells[len(table.header) :])
    if mode == at.get("tracking_mode", -1) or (whole and not (mode and "tracking_mode" in at)):
        return cells
    if surplus < 0 and len(cells) <= last + 1:
        return []
    gap = at.get("experiment_id", len(cells))
    for tried in cells, [*cells[:gap], "", *cells[gap:]]:
        if all(at.get(part, math.inf) < len(tried) for part in _PARTS):
            *parts, total = (KWH.value(tried[at[n]] or "0") for n in (*_PARTS, "energy_consumed"))
            sound = math.isclose(sum(parts), total, rel_tol=0.02)
        else:
            pushed_on = surplus >= 0 and NUMBER.fullmatch(tried[last + 1])
            sound = not pushed_on and all(NUMBER.fullmatch(tried[at[n]]) for n in _NEEDED[1:])
        if sound:
            moved = {at.get(name) for name in ("gpu_count", "pue", "gpu_names")}
            return ["" if n > last and n in moved else cell for n, cell in enumerate(tried)]
    if surplus > 0:
        cause = f"line {line} has more cells than the header."
        raise InputError(cause, "Quote any that holds the separator.")
    return []


CODECARBON = Layout(
    as_written(*_NEEDED, *_PARTS, "run_id", "experiment_id", "project_name", "task_name")
    | as_written("country_iso_code", "gpu_count", "tracking_mode", "pue"),
    _NEEDED,
    "CodeCarbon's file has timestamp, duration, energy_consumed and emissions.",
    "CodeCarbon",
    _fit,
)
ECO2AI = Layout(
    {
        **as_written("duration", "project_name", "epoch"),
        "timestamp": "starttime",
        "energy_consumed": "powerconsumption",
        "emissions": "co2emissions",
        "run_id": "id",
        "task_name": "experimentdescription",
        "gpu_names": "gpuname",
        "country_iso_code": "regioncountry",
    },
    _NEEDED,
    "eco2AI's file has start_time, duration(s), power_consumption(kWh) and CO2_emissions(kg).",
    "eco2AI",
    _fit,
)
KINDS = (CODECARBON.kind, ECO2AI.kind)


def _rows(table: Table) -> Iterator[Record]:
    needed = zip(*map(table.texts, _NEEDED[:3]), strict=True)
    filled = (MISSING.isdisjoint(map(str.lower, cells)) for cells in needed)
    table.keep(filled, "no time, duration or energy")
    read: Record = {
        "timestamp": table.moments("timestamp", usual=local_zone()),
        "duration": table.numbers("duration", SECONDS),
        "energy_consumed": table.numbers("energy_consumed", KWH),
        "emissions": table.numbers("emissions", GRAMS, usual=1000),
        **{name: table.numbers(name, COUNT, needed=False) for name in ("gpu_count", "pue")},
        **{name: table.numbers(name, KWH, needed=False) for name in _PARTS},
    }
    for row in table.records({*CODECARBON.titles, *ECO2AI.titles}, read):
        own_id = "" if row["run_id"].lower() in MISSING else row["run_id"].lower()
        made_up = f"{row['project_name'] or None} {row['task_name']} {row['timestamp']:.0f}"
        yield row | {"tool": table.kind, "run_id": own_id or made_up}


def _usage(row: Record) -> Usage:
    tool, models = row["tool"], re.findall(r"(\d{1,6}) device", row["gpu_names"])
    # The weakest claim, since neither tool records which figures came from a sensor.
    detail = f"{tool}'s figure, which may have been measured"
    return Usage(
        row["timestamp"] - (row["duration"] if tool == CODECARBON.kind else 0),  # it gives the end
        row["duration"],
        0.0,
        row["energy_consumed"],
        {part[:3]: Component(row[part], "modelled", detail) for part in _PARTS if row[part]},
        row["emissions"],
        None,
        [f"These are {tool}'s figures, as imported. It does not record how a run ended."],
        gpus_used=int(row["gpu_count"] or sum(map(int, models))),
    )


def _added(rows: Sequence[Record]) -> Usage:
    """eco2AI writes a row for each epoch. One for the whole run holds the epochs in its time."""
    latest: dict[tuple[int, str], Usage] = {}
    for row in sorted(rows, key=itemgetter("duration")):
        epoch = row["epoch"] if re.search(r"\d", row["epoch"]) else ""
        latest[round(row["timestamp"]), epoch] = _usage(row)
    used, covered_to = [], -math.inf
    for (_, epoch), usage in sorted(latest.items()):
        if usage.started_at + usage.duration_s / 2 >= covered_to:
            used.append(usage)
            covered_to = covered_to if epoch else usage.started_at + usage.duration_s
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
    for row in (row for table in tables for row in _rows(table)):
        is_task = row["tool"] == CODECARBON.kind and row["task_name"]
        by_run[f"{row['run_id']} {row['task_name']}" if is_task else row["run_id"]].append(row)
    if joined := sum(len(rows) - 1 for rows in by_run.values()):
        tables[-1].notes.append(f"Rows that were merged with another of the same run: {joined:,}.")
    for identity, rows in by_run.items():
        # CodeCarbon writes running totals at each flush, so its longest row is the run.
        last = max(rows, key=itemgetter("duration"))
        tool, run_id, project = last["tool"], last["run_id"], last["project_name"]
        usage = _usage(last) if tool == CODECARBON.kind else _added(rows)
        country = _country(last["country_iso_code"].partition("/")[0].strip().upper())
        source = runs.source_of(usage, f"as priced by {tool}", None, country)
        spec = JobSpec(name=last["task_name"] or project or tool, project=project or None)
        whole = runs.PART_OF + runs.as_uuid(run_id).hex if identity != run_id else None
        job = runs.finished_job(identity, tool, spec, source, usage)
        yield replace(
            job, pue=last["pue"] or 1.0, fingerprint=runs.NO_ID if " " in run_id else whole
        )
