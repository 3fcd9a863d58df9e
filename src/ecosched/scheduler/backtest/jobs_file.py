"""A user's jobs file: `submit,duration_s,deadline` rows, or what `sacct` prints."""

import re
from pathlib import Path

from ecosched.data.series import Series
from ecosched.errors import InputError
from ecosched.formats import numbers, times
from ecosched.formats.tables.cells import MISSING, Quantity
from ecosched.formats.tables.hints import FileHints
from ecosched.formats.tables.reader import Head, Layout, find_tables, only
from ecosched.formats.tables.sheets import Row
from ecosched.formats.tables.stamps import is_time
from ecosched.formats.tables.table import Table
from ecosched.scheduler.accounting.histories import sacct
from ecosched.scheduler.backtest import workloads
from ecosched.scheduler.backtest.workloads import Arrival, Workload
from ecosched.scheduler.planning.model import DEFAULT_SLACK_S

_JOBS = Layout(
    {
        "submit": "(submit|submitted|submission|arrival)(at|time|date)?",
        "duration_s": "duration|runtime|elapsed",
        "deadline": "(deadline|due)(at|by|time|date)?",
        "watts": "watts?|power",
        "gpus": "(n|num|numberof)?gpus?(count)?",
    },
    ("submit", "duration_s", "deadline"),
    "It needs the columns submit,duration_s,deadline, and may have watts and gpus, with rows such "
    "as 2030-01-31T09:00:00Z,14400,2030-02-01T09:00:00Z. "
    "The output of sacct is read too, if it has JobID.",
)
_SPAN = "Give seconds above 0, or a span such as 4h."
_DURATION = Quantity("a duration", _SPAN, times.parse_duration, 1e-3, times.LONGEST_S, 1000)
_POWER = Quantity("a power", "Give watts, 0 or more.", numbers.parse_watts, 0, numbers.MOST_W, 10)
_GPUS = Quantity("a number of GPUs", "Give a whole number.", None, 0, 1e9)


def _locate(rows: list[Row]) -> Head | None:
    """Without a header, the order is the usual one."""
    if (head := sacct.locate(rows)) and not any(
        re.match("(?i)deadline|due", each) for each in head.titles
    ):
        return head
    if (head := _JOBS(rows)) or not (rows and rows[0][1][2:] and is_time(rows[0][1][0])):
        return head
    return Head(rows[0][0] - 1, [], {name: at for at, name in enumerate(_JOBS.titles)}, 0)


def _arrivals(table: Table) -> list[Arrival]:
    dues = table.texts("deadline")
    dates = ["" if times.span_in(text) else text for text in dues]
    submits = table.moments("submit", "deadline")
    deadlines = table.moments("deadline", "submit", texts=dates, needed=False)
    durations, powers = table.numbers("duration_s", _DURATION), table.numbers("watts", _POWER)
    jobs, counts = [], table.numbers("gpus", _GPUS)
    for row, (duration_s, power_w, gpus) in enumerate(zip(durations, powers, counts, strict=True)):
        if duration_s is None:
            raise table.error(row, f"{table.texts('duration_s')[row]!r} is not a duration", _SPAN)
        if gpus and not gpus.is_integer():
            raise table.error(row, f"'{gpus}' is not {_GPUS.what}", _GPUS.remedy)
        span_s = times.span_in(dues[row]) or duration_s + DEFAULT_SLACK_S
        deadline = deadlines[row] or submits[row] + min(span_s, 2 * times.LONGEST_S)
        if deadline < submits[row]:
            fault = f"the deadline {dues[row]!r} is before the job's submission"
            raise table.error(row, fault, "Give the moment by which it must end, or a span: 24h.")
        power_w = workloads.DEFAULT_POWER_W if power_w is None else power_w
        gpus = 1 if gpus is None else gpus
        jobs.append(Arrival(submits[row], duration_s, deadline, power_w, int(gpus)))
    defaults = {"deadline": "24 h of slack", "watts": "1 kW"}
    for name, default in (defaults | {"gpus": "one"} if any(counts) else defaults).items():
        if count := sum(text.lower() in MISSING for text in table.texts(name)):
            table.notes.append(f"Jobs that give no {name} were taken to have {default}: {count:,}.")
    return jobs


def _from_slurm(table: Table, history: Series) -> Workload:
    jobs, runs = [], sacct.allocations(table)
    for run in runs:
        deadline = run.submit + run.duration_s + DEFAULT_SLACK_S
        power_w = run.power_w or workloads.DEFAULT_POWER_W
        jobs.append(Arrival(run.submit, run.duration_s, deadline, power_w, run.gpus))
    table.note(
        [n for n, run in zip(table.lines, runs, strict=True) if not run.power_w],
        "Jobs with neither energy nor resources were taken to draw 1 kW",
    )
    table.keep((workloads.covered(job, history) for job in jobs), "jobs outside the history")
    if not table.lines:
        remedy = f"{workloads.span_of(history)} Give sacct a --starttime within it."
        raise InputError(f"{table.where} has no finished job within the history.", remedy)
    notes = [*table.notes, "sacct gives no deadlines, so each job was given 24 h of slack."]
    kept = [job for job in jobs if workloads.covered(job, history)]
    return Workload(kept, f"Slurm's accounting in {table.where}", notes)


def read_jobs_file(path: Path, history: Series, hints: FileHints | None = None) -> Workload:
    """Of the hints, the time zone, the order of dates and the decimal mark apply."""
    absent = f"{path.name} has no header that names submit, duration_s and deadline."
    table = only(find_tables(path, _locate, hints, "--jobs"), absent, _JOBS.remedy)
    if table.kind == sacct.KIND:
        return _from_slurm(table, history)
    if not table.lines:
        raise InputError(f"{path.name} has no jobs.", _JOBS.remedy)
    if not table.header:
        table.notes.append(
            f"{path.name} has no header, so it was read as {','.join(_JOBS.titles)}."
        )
    for row, cells in enumerate(table.rows()):
        if any(cells[len(table.header or _JOBS.titles) :]):
            raise table.error(
                row, "it has more cells than the header", "Put decimal commas in quotes."
            )
    used = {*table.columns.values(), *table.titled(".*units?|tz|.*zone|.*offset")}
    if unused := [title for at, title in enumerate(table.header) if title and at not in used]:
        table.notes.append(f"These columns of {path.name} were not used: {', '.join(unused)}.")
    jobs = _arrivals(table)
    for row, job in enumerate(jobs):
        if not workloads.covered(job, history):
            span = f"{times.iso(job.submit)} to {times.iso(job.submit + job.duration_s)}"
            remedy = f"{workloads.span_of(history)} Give jobs within it, or a longer history."
            raise table.error(row, f"the job runs from {span}, outside the history", remedy)
    return Workload(jobs, f"your file {path.name}", table.notes)
