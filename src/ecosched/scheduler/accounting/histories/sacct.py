"""Slurm's accounting, as `sacct` prints it: in columns, or with --parsable or --parsable2."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ecosched.data.grid import Grid
from ecosched.formats.options import refuse
from ecosched.formats.tables.cells import Quantity
from ecosched.formats.tables.reader import Head, Layout, as_written
from ecosched.formats.tables.sheets import Row
from ecosched.formats.tables.table import Record, Table
from ecosched.formats.times import local_zone
from ecosched.formats.units import JOULES_PER_KWH
from ecosched.scheduler.accounting.histories import runs
from ecosched.scheduler.jobs.job import Job, Outcome
from ecosched.scheduler.jobs.records import Captured, Component, Usage
from ecosched.scheduler.jobs.spec import JobSpec
from ecosched.tracker.meters.charges import UNKNOWN_GPU_W
from ecosched.tracker.meters.hardware import RAM_W_PER_GB, UNKNOWN_CPU_W_PER_THREAD

KIND = "sacct"
_REMEDY = (
    "Make the file with: sacct --parsable2 --starttime DATE --format "
    "JobID,JobName,User,Account,Submit,Start,Elapsed,State,AllocTRES,ConsumedEnergyRaw"
)
_MODEL = (
    f"{UNKNOWN_CPU_W_PER_THREAD:g} W a CPU, {UNKNOWN_GPU_W:g} W a GPU and {RAM_W_PER_GB:g} W a GB, "
    "for all that was allocated"
)
_COUNTERS = "Slurm's counters, which cover whole nodes, and so any other jobs on them"
_FIELDS = """
    jobid jobidraw jobname user account cluster submit start end elapsed elapsedraw state exitcode
    alloctres reqtres allocgres alloccpus ncpus consumedenergy consumedenergyraw
"""
_RESOURCES = ("alloctres", "allocgres", "reqtres")
_UNFINISHED = {"PENDING", "RUNNING", "SUSPENDED", "Unknown", "None"}  # as a state, start or end
_OUTCOMES = {"COMPLETED": Outcome.SUCCEEDED, "": Outcome.SUCCEEDED, "CANCELLED": Outcome.CANCELLED}


def _scaled(text: str, step: int = 1000) -> float | None:
    match = re.fullmatch(r"(\d{1,25}(?:\.\d+)?)([KMGTP]?)", text)
    return float(match[1]) * step ** " KMGTP".index(match[2] or " ") if match else None


def _parse_joules(text: str, name: str) -> float:
    if (joules := _scaled(text.removesuffix("J"))) is None:
        raise refuse(text, name, "Give joules.")
    return joules


# Slurm's "no value" is a number near 2**64.
_JOULES = Quantity("an energy", _REMEDY, _parse_joules, 0, 1e15)


def _fit(row: Row, table: Table) -> list[str]:
    """sacct quotes nothing, and a job's name may hold the separator."""
    _, cells = row
    surplus, at = len(cells) - len(table.header), table.columns.get("jobname")
    if surplus > 0 and at is not None:
        return [*cells[:at], "|".join(cells[at : at + surplus + 1]), *cells[at + surplus + 1 :]]
    return [] if surplus else cells


_LAYOUTS = [
    Layout(as_written(*_FIELDS.split()), [key], _REMEDY, KIND, _fit)
    for key in ("jobid", "jobidraw")
]


def locate(rows: list[Row]) -> Head | None:
    head = _LAYOUTS[0](rows) or _LAYOUTS[1](rows)
    is_slurms = head and head.columns.keys() & {"elapsed", "elapsedraw", "end", "state", "exitcode"}
    return head if is_slurms else None


class Allocation(NamedTuple):
    job_id: str
    cluster: str
    name: str
    user: str
    account: str
    state: str
    submit: float
    start: float
    duration_s: float
    cpus: int
    gpus: int
    modelled_w: dict[str, float]  # by component; empty if the file gives no resources
    measured_w: float | None

    @property
    def power_w(self) -> float:
        return self.measured_w or sum(self.modelled_w.values())


def _first(table: Table, *names: str) -> str:
    return next((name for name in names if name in table.columns), names[0])


def _keep_finished_jobs(table: Table) -> None:
    ids = zip(table.texts("jobid"), table.texts("jobidraw"), strict=True)
    table.keep(("." not in own + raw for own, raw in ids), "steps, which their jobs' rows cover")
    rows = zip(*map(table.texts, ("state", "start", "end")), strict=True)
    ended = (_UNFINISHED.isdisjoint(cells) for cells in rows)
    table.keep(ended, "jobs that are pending or running, or never started")
    for row, text in enumerate(table.texts(_first(table, "jobidraw", "jobid"))):
        if text.endswith("+") and "[" not in text:
            fault = f"the id {text!r} is cut short, so a job cannot be told from its steps"
            raise table.error(row, fault, "Give sacct JobID%30, or --parsable2.")


def _resources(text: str) -> dict[str, float]:
    """From `cpu=4,gres/gpu=2,mem=8G`, or the older `gpu:2`. A + marks where sacct cut it short."""
    pairs = re.findall(r"(?:^|,)(?:gres[/:])?([^=,]+)[=:]([\d.]+[KMGTP]?)(?=,|$)", text)
    found = {name: _scaled(amount, 1024) or 0 for name, amount in pairs}
    by_model = sum(count for name, count in found.items() if name.startswith("gpu:"))
    return {"gpu": by_model} | found


def _rows(table: Table) -> Iterator[Record]:
    """Whichever of sacct's fields there are, under one name for each thing."""
    clocks = [name for name in ("submit", "start", "end") if name in table.columns]
    elapsed = _first(table, "elapsedraw", "elapsed")
    texts = [re.sub(r"^(?=\d\d:[\d.]+$)", "0:", text) for text in table.texts(elapsed)]  # MM:SS
    energy = _first(table, "consumedenergyraw", "consumedenergy")
    read: Record = {
        **{name: table.moments(name, *clocks, usual=local_zone()) for name in clocks},
        "elapsed": table.numbers(elapsed, runs.SECONDS, texts=texts),
        "joules": table.numbers(energy, _JOULES, needed=False),
        "cpus": table.texts(_first(table, "alloccpus", "ncpus")),
        "tres": table.texts(_first(table, *_RESOURCES)),
    }
    for at, row in enumerate(table.records(_FIELDS.split(), read)):
        if row["elapsed"] is None and row["start"] and row["end"]:
            row["elapsed"] = row["end"] - row["start"]
        if row["elapsed"] is None or not clocks:
            raise table.error(at, "it does not say when its job ran, and for how long", _REMEDY)
        start = row["start"] or (row["end"] - row["elapsed"] if row["end"] else row["submit"])
        yield row | {"submit": min(start, row["submit"] or start), "start": start}


def _allocation(row: Record) -> Allocation:
    has = {"cpu": _scaled(row["cpus"], 1024) or 0, "mem": 0} | _resources(row["tres"])
    watts = {
        "cpu": has["cpu"] * UNKNOWN_CPU_W_PER_THREAD,
        "gpu": has["gpu"] * UNKNOWN_GPU_W,
        "ram": has["mem"] / 1e9 * RAM_W_PER_GB,
    }
    counted = re.search(r"\benergy=(\d{1,15})(?:,|$)", row["tres"])
    joules = row["joules"] or (int(counted[1]) if counted else 0)
    is_whole = row["jobid"] and not row["jobid"].endswith("+")
    return Allocation(
        row["jobid" if is_whole else "jobidraw"],
        row["cluster"],
        row["jobname"],
        row["user"],
        row["account"],
        row["state"].partition(" ")[0].rstrip("+").upper(),
        row["submit"],
        row["start"],
        row["elapsed"],
        int(has["cpu"]),
        int(has["gpu"]),
        {part: each for part, each in watts.items() if each},
        joules / row["elapsed"] if joules and row["elapsed"] else None,
    )


def allocations(table: Table) -> list[Allocation]:
    """One for each job, or task of an array, that has run and ended."""
    _keep_finished_jobs(table)
    found: dict[object, Allocation] = {}
    is_new = []
    for run in map(_allocation, _rows(table)):
        key = run.cluster, run.job_id, run.start
        is_new.append(run.duration_s > 0 and found.setdefault(key, run) is run)
    resources = table.texts(_first(table, *_RESOURCES))
    cut = [line for line, text in zip(table.lines, resources, strict=True) if text[-1:] == "+"]
    table.note(cut, "sacct cut the resources short, so GPUs may be missed; ask for AllocTRES%100")
    table.keep(is_new, "jobs that ran for no time, or are listed twice")
    if measured := sum(bool(run.measured_w) for run in found.values()):
        table.notes.append(f"Jobs whose energy is from {_COUNTERS}: {measured:,}.")
    if modelled := sum(bool(run.modelled_w and not run.measured_w) for run in found.values()):
        table.notes.append(f"Jobs whose energy is modelled, at {_MODEL}: {modelled:,}.")
    if found and not any(resources):
        table.notes.append(f"{table.where} gives no AllocTRES, so no GPU is counted.")
    return list(found.values())


def jobs(table: Table, grid: Grid, pue: float) -> Iterator[Job]:
    """Priced with `grid`, where that covers them."""
    source, unpriced = grid.source, []
    for row, run in enumerate(allocations(table)):
        if not run.power_w:
            raise table.error(row, "it gives neither the job's energy nor its resources", _REMEDY)
        kwh_per_w, end = run.duration_s * pue / JOULES_PER_KWH, run.start + run.duration_s
        parts = {
            name: Component(w * kwh_per_w, "modelled", _MODEL) for name, w in run.modelled_w.items()
        }
        if run.measured_w:
            parts = {"nodes": Component(run.power_w * kwh_per_w, "measured", _COUNTERS)}
        kwh, series = run.power_w * kwh_per_w, grid.series(run.start, end)
        co2_g = kwh * series.mean(run.start, end) if series.covers(run.start, end) else None
        unpriced += [table.lines[row]] * (co2_g is None)
        usage = Usage(run.start, run.duration_s, 0.0, kwh, parts, co2_g, None, gpus_used=run.gpus)
        # The same in every export, whatever its fields and time zone.
        fingerprint = f"slurm {run.job_id} {run.duration_s:.0f}"
        spec = JobSpec(name=run.name or run.job_id, project=run.account or None)
        job = runs.finished_job(
            f"{fingerprint} {run.cluster} {run.start}", "Slurm", spec, source, usage
        )
        yield replace(
            job,
            fingerprint=fingerprint,
            captured=Captured(user=run.user or None),
            outcome=_OUTCOMES.get(run.state, Outcome.FAILED),
            submitted_at=run.submit,
            queued_at=run.submit,
            site=run.cluster or "slurm",
            siting=replace(job.siting, slurm_id=run.job_id),
            cpus=run.cpus,
            pue=pue,
        )
    table.note(unpriced, "Jobs outside the intensity file have no CO2")
