"""Slurm's accounting, as `sacct` prints it: in columns, or with --parsable or --parsable2."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ecosched.data.grid import Grid
from ecosched.errors import InputError
from ecosched.formats.options import refuse
from ecosched.formats.tables.cells import Quantity
from ecosched.formats.tables.reader import Head, Layout
from ecosched.formats.tables.sheets import Row
from ecosched.formats.tables.table import Table
from ecosched.formats.times import local_zone
from ecosched.formats.units import JOULES_PER_KWH
from ecosched.scheduler.accounting.histories import runs
from ecosched.scheduler.jobs.job import Job, Outcome
from ecosched.scheduler.jobs.records import Component, Usage
from ecosched.scheduler.jobs.spec import JobSpec
from ecosched.tracker.meters.charges import UNKNOWN_GPU_W
from ecosched.tracker.meters.hardware import RAM_W_PER_GB, UNKNOWN_CPU_W_PER_THREAD

KIND = "sacct"
_REMEDY = (
    "Make the file with: sacct --parsable2 --starttime DATE --format "
    "JobID,JobName,User,Account,Submit,Start,Elapsed,State,AllocTRES,ConsumedEnergyRaw"
)
MODEL = (
    f"{UNKNOWN_CPU_W_PER_THREAD:g} W a CPU, {UNKNOWN_GPU_W:g} W a GPU and {RAM_W_PER_GB:g} W a GB, "
    "for all that was allocated"
)
_COUNTERS = "Slurm's counters, which cover whole nodes, and so any other jobs on them"
_FIELDS = """
    jobid jobidraw jobname user account cluster submit start end elapsed elapsedraw state exitcode
    alloctres reqtres allocgres alloccpus ncpus consumedenergy consumedenergyraw
"""
_UNFINISHED = ("PENDING", "RUNNING", "SUSPENDED", "PD", "R", "S")
_OUTCOMES = {"COMPLETED": Outcome.SUCCEEDED, "": Outcome.SUCCEEDED, "CANCELLED": Outcome.CANCELLED}


def _scaled(text: str, step: int = 1000) -> float | None:
    match = re.fullmatch(r"(\d{1,25}(?:\.\d+)?)([KMGTP]?)", text)
    return float(match[1]) * step ** " KMGTP".index(match[2] or " ") if match else None


def _parse_joules(text: str, name: str) -> float:
    if (joules := _scaled(text.removesuffix("J") if text != "1J" else "1")) is None:
        raise refuse(text, name, "Give joules.")
    return joules


# Slurm's "no value" is a number near 2**64.
_JOULES = Quantity("an energy", _REMEDY, _parse_joules, 0, 1e15)


def _fit(cells: list[str], table: Table) -> list[str]:
    """sacct quotes nothing, and a job's name may hold the separator."""
    surplus, at = len(cells) - len(table.header), table.columns.get("jobname")
    if surplus > 0 and at is not None:
        return [*cells[:at], "|".join(cells[at : at + surplus + 1]), *cells[at + surplus + 1 :]]
    return [] if surplus else cells


_LAYOUTS = [
    Layout({name: name for name in _FIELDS.split()}, [key], _REMEDY, KIND, _fit)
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
    measured_j: float | None

    @property
    def power_w(self) -> float:
        return (
            self.measured_j / self.duration_s if self.measured_j else sum(self.modelled_w.values())
        )


def _first(table: Table, *names: str) -> str:
    return next((name for name in names if name in table.columns), names[0])


def _keep_finished_jobs(table: Table) -> None:
    ids = table.texts(_first(table, "jobid", "jobidraw"))
    table.keep(("." not in text for text in ids), "steps, which their jobs' rows cover")
    states, starts, ends = map(table.texts, ("state", "start", "end"))
    ended = (
        state not in _UNFINISHED and "Unknown" not in (start, end) and start != "None"
        for state, start, end in zip(states, starts, ends, strict=True)
    )
    table.keep(ended, "jobs that are pending or running, or never started")
    if "jobidraw" in table.columns:
        steps = ("." in text for text in table.texts("jobidraw"))
        table.keep((not step for step in steps), "steps, which their jobs' rows cover")
    for row, text in enumerate(table.texts(_first(table, "jobidraw", "jobid"))):
        if text.endswith("+") and "[" not in text:
            fault = f"the id {text!r} is cut short, so a job cannot be told from its steps"
            raise table.error(row, fault, f"Ask for JobID%30. Or: {_REMEDY}")


def _resources(text: str) -> dict[str, float]:
    """From `cpu=4,gres/gpu=2,mem=8G`, or the older `gpu:2`. A + marks where sacct cut it short."""
    pairs = re.findall(r"(?:^|,)(?:gres[/:])?([^=,]+)[=:]([\d.]+[KMGTP]?)(?=,|$)", text)
    found = {name: _scaled(amount, 1024) or 0 for name, amount in pairs}
    by_model = sum(count for name, count in found.items() if name.startswith("gpu:"))
    return {"gpu": by_model} | found


def allocations(table: Table) -> list[Allocation]:
    """One for each job, or task of an array, that has run and ended."""
    clocks = [name for name in ("submit", "start", "end") if name in table.columns]
    elapsed = _first(table, "elapsedraw", "elapsed")
    if not (clocks and (elapsed in table.columns or clocks[-2:] == ["start", "end"])):
        raise InputError(f"{table.where} does not say when its jobs ran, and how long.", _REMEDY)
    _keep_finished_jobs(table)
    moments, count = table.moments(*clocks, usual=local_zone()), len(table.lines)
    when = {name: moments[n * count : (n + 1) * count] for n, name in enumerate(clocks)}
    spans = [
        f"0:{text}" if re.fullmatch(r"\d\d:[\d.]+", text) else text for text in table.texts(elapsed)
    ]
    seconds = table.numbers(elapsed, runs.SECONDS, texts=spans)
    joules = table.numbers(
        _first(table, "consumedenergyraw", "consumedenergy"), _JOULES, needed=False
    )
    cpus = table.texts(_first(table, "alloccpus", "ncpus"))
    tres = table.texts(_first(table, "alloctres", "allocgres", "reqtres"))
    cut = [line for line, text in zip(table.lines, tres, strict=True) if text.endswith("+")]
    table.note(cut, "sacct cut the resources short, so GPUs may be missed; ask for AllocTRES%100")
    names = (_first(table, "jobid", "jobidraw"), "cluster", "jobname", "user", "account", "state")
    found, raw_ids = [], table.texts("jobidraw")
    for row, (job_id, cluster, name, user, account, state) in enumerate(
        zip(*map(table.texts, names), strict=True)
    ):
        duration_s = seconds[row]
        if duration_s is None and not {"start", "end"} <= when.keys():
            raise table.error(row, "it has no elapsed time", _REMEDY)
        duration_s = when["end"][row] - when["start"][row] if duration_s is None else duration_s
        known = next(name for name in ("start", "end", "submit") if name in when)
        start = when[known][row] - duration_s * (known == "end")
        submit = min(start, when["submit"][row]) if "submit" in when else start
        has = {"cpu": _scaled(cpus[row], 1024) or 0, "mem": 0} | _resources(tres[row])
        watts = {
            "cpu": has["cpu"] * UNKNOWN_CPU_W_PER_THREAD,
            "gpu": has["gpu"] * UNKNOWN_GPU_W,
            "ram": has["mem"] / 1e9 * RAM_W_PER_GB,
        }
        counted = re.search(r"\benergy=(\d{1,15})(?:,|$)", tres[row])
        found.append(
            Allocation(
                raw_ids[row] if job_id.endswith("+") else job_id,
                cluster,
                name,
                user,
                account,
                state.partition(" ")[0].rstrip("+").upper(),
                submit,
                start,
                duration_s,
                int(has["cpu"]),
                int(has["gpu"]),
                {part: each for part, each in watts.items() if each},
                joules[row] or (float(counted[1]) if counted else None) or None,
            )
        )
    table.keep((each.duration_s > 0 for each in found), "jobs that ran for no time")
    found = [each for each in found if each.duration_s > 0]
    firsts = {(each.cluster, each.job_id, each.start): each for each in reversed(found)}
    is_first = [firsts[each.cluster, each.job_id, each.start] is each for each in found]
    table.keep(is_first, "jobs that are listed twice")
    found = [each for each, first in zip(found, is_first, strict=True) if first]
    if measured := sum(bool(each.measured_j) for each in found):
        table.notes.append(f"Jobs whose energy is from {_COUNTERS}: {measured:,}.")
    if modelled := sum(bool(each.modelled_w and not each.measured_j) for each in found):
        table.notes.append(f"Jobs whose energy is modelled, at {MODEL}: {modelled:,}.")
    if found and not {"alloctres", "allocgres", "reqtres"} & table.columns.keys():
        table.notes.append(f"{table.where} has no AllocTRES, so no GPU is counted.")
    return found


def jobs(table: Table, grid: Grid, pue: float) -> Iterator[Job]:
    """Priced with `grid`, where that covers them."""
    source, rows, unpriced = grid.source, grid.history.known if grid.history else grid.rows, []
    for row, run in enumerate(allocations(table)):
        if not run.power_w:
            raise table.error(row, "it gives neither the job's energy nor its resources", _REMEDY)
        kwh_per_w, end = run.duration_s * pue / JOULES_PER_KWH, run.start + run.duration_s
        parts = {
            name: Component(w * kwh_per_w, "modelled", MODEL) for name, w in run.modelled_w.items()
        }
        if run.measured_j:
            parts = {"nodes": Component(run.power_w * kwh_per_w, "measured", _COUNTERS)}
        kwh, series = run.power_w * kwh_per_w, rows or grid.series(run.start, end)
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
            outcome=_OUTCOMES.get(run.state, Outcome.FAILED),
            submitted_at=run.submit,
            queued_at=run.submit,
            site=run.cluster or "slurm",
            siting=replace(job.siting, slurm_id=run.job_id),
            cpus=run.cpus,
            pue=pue,
        )
    table.note(unpriced, "Jobs outside the intensity file have no CO2")
