"""Our own `report --csv`, as another member of a lab exported it."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

import msgspec

from ecosched.data import regions
from ecosched.data.sources import BASIS_WORDS, Source
from ecosched.formats.tables.cells import Quantity
from ecosched.formats.tables.reader import Layout, as_written
from ecosched.formats.tables.table import Record, Table
from ecosched.formats.units import HOUR_S
from ecosched.scheduler.accounting.histories import runs
from ecosched.scheduler.accounting.histories.runs import COUNT, GRAMS, KWH, SECONDS
from ecosched.scheduler.jobs.job import Job, Outcome, State
from ecosched.scheduler.jobs.records import (
    LOCAL,
    Captured,
    Component,
    Estimate,
    Offer,
    Prediction,
    Siting,
    Transfer,
    Usage,
    Work,
)
from ecosched.scheduler.jobs.spec import JobSpec
from ecosched.tracker.meters.charges import METHODS_BEST_FIRST

# The export puts an apostrophe before text that a spreadsheet would take for a formula.
_GUARD = re.compile(r"^'(?=\s*[=+@-])")
_PARTS = ("cpu", "gpu", "ram")
_SAVING = replace(GRAMS, what="a number", low=-GRAMS.high)
_NEEDED = ("submitted_at", "duration_s", "energy_kwh", "co2_g")
_MOMENTS = ("submitted_at", "started_at", "finished_at")
_TEXTS = (
    *("id", "run_id", "user", "name", "project", "site", "moved_from", "state", "outcome"),
    *("params", "intensity_source"),
)
_METHODS = tuple(f"{part}_method" for part in _PARTS)
_FIGURES: dict[str, Quantity] = {
    **dict.fromkeys(("duration_s", "predicted_duration_s", "paused_s"), SECONDS),
    **{
        f"{of}_energy_kwh".lstrip("_"): KWH for of in ("", "predicted", "pilot", "earlier", *_PARTS)
    },
    **{f"{of}_co2_g".lstrip("_"): GRAMS for of in ("", "predicted", "pilot", "earlier", "run_now")},
    **dict.fromkeys(("saved_co2_g", "saved_by_moving_co2_g"), _SAVING),
    **dict.fromkeys(("gpu_hours", "epochs", "steps", "pue", "attempts"), replace(COUNT, high=1e15)),
    **dict.fromkeys(("peak_memory_bytes", "peak_gpu_memory_bytes"), replace(COUNT, high=1e18)),
}
LAYOUT = Layout(
    as_written(*_MOMENTS, *_TEXTS, *_METHODS, *_FIGURES, "region", "intensity_basis"),
    _NEEDED,
    "Give the file that `ecosched report --csv` wrote.",
    "ecosched",
)


def _labels(table: Table, name: str, known: Collection[str]) -> list[str | None]:
    """As we spell them, whatever their case."""
    spelt = {label.lower(): label for label in known}
    texts = [text.lower() for text in table.texts(name)]
    lines = [n for n, text in zip(table.lines, texts, strict=True) if text and text not in spelt]
    table.note(lines, f"{table.title(name)!r} is not one that we know, and was not used")
    return [spelt.get(text) for text in texts]


def _source(row: Record, usage: Usage) -> Source:
    basis, region = row["intensity_basis"], regions.all_regions().get(row["region"])
    words = re.sub(r"^\S+ \(.*?\): ", "", row["intensity_source"]).removeprefix("as exported: ")
    words = words.removesuffix(f", {BASIS_WORDS.get(basis)}") or "no source named"
    return runs.source_of(usage, f"as exported: {words}", basis, region)


def _params(text: str) -> dict[str, str]:
    try:
        return msgspec.json.decode(text, type=dict[str, str])
    except msgspec.DecodeError:
        return {}


def _usage(row: Record, started_at: float) -> Usage:
    duration_s, epochs, steps = row["duration_s"] or 0.0, row["epochs"], row["steps"]
    peaks = (row[name] for name in ("peak_memory_bytes", "peak_gpu_memory_bytes"))
    memory, gpu_memory = (None if peak is None else int(peak) for peak in peaks)
    parts = {
        part: Component(kwh, row[f"{part}_method"] or "modelled")
        for part in _PARTS
        if (kwh := row[f"{part}_energy_kwh"]) is not None
    }
    return Usage(
        started_at,
        duration_s,
        0.0,
        row["energy_kwh"] or 0.0,
        parts,
        row["co2_g"],
        row["run_now_co2_g"],
        ["These figures are from an export, as they stood when it was made."],
        paused_s=row["paused_s"] or 0.0,
        gpus_used=round((row["gpu_hours"] or 0) * HOUR_S / duration_s) if duration_s else 0,
        peak_memory_bytes=memory,
        peak_gpu_memory_bytes=gpu_memory,
        work=Work(epochs, steps) if epochs or steps else None,
    )


def _with_move(job: Job, row: Record) -> Job:
    """Reports work savings out, so this restores what they were worked out from."""
    saved_g, by_moving_g = row["saved_co2_g"], row["saved_by_moving_co2_g"]
    run, origin = job.actual, row["moved_from"]
    if not origin and job.site != LOCAL and by_moving_g is None:
        origin = "an unnamed site"  # version 0.1 did not tell waiting from moving
    if not (origin and run and saved_g is not None and run.run_now_co2_g is not None):
        return job
    sent_g = run.run_now_co2_g - (run.co2_g or 0) - (row["pilot_co2_g"] or 0) - saved_g
    there_g = None if by_moving_g is None else run.run_now_co2_g - by_moving_g - sent_g
    offers = tuple(Offer(site, job.source, job.pue) for site in (origin, job.site))
    siting = Siting(offers, transfer=Transfer(0, sent_g))
    return replace(job, siting=siting, actual=replace(run, run_now_there_co2_g=there_g))


def _job(row: Record) -> Job:
    submitted_at, started_at = row["submitted_at"], row["started_at"] or None
    usage = _usage(row, started_at or submitted_at)

    def overhead(of: str) -> Usage | None:
        kwh, grams = row[f"{of}_energy_kwh"], row[f"{of}_co2_g"]
        return None if kwh is None else Usage(submitted_at, 0.0, 0.0, kwh, {}, grams, None)

    seconds, kwh, grams = (row[f"predicted_{name}"] for name in _NEEDED[1:])
    estimate = None
    if seconds is not None and kwh is not None:
        estimate = Estimate(seconds, (seconds, seconds), kwh, (kwh, kwh), "As exported.")
    identity = row["run_id"].lower() or f"{row['id']} {row['name']} {int(submitted_at)}"
    spec = JobSpec(name=row["name"] or "job", project=row["project"] or None)
    job = replace(
        runs.finished_job(identity, LAYOUT.kind, spec, _source(row, usage), usage),
        fingerprint=None if row["run_id"] else runs.NO_ID,
        captured=Captured(user=row["user"] or None, params=_params(row["params"])),
        attempt=int(row["attempts"] or 1),
        outcome=Outcome(row["outcome"].lower() or Outcome.SUCCEEDED),
        submitted_at=submitted_at,
        queued_at=submitted_at,
        started_at=started_at,
        finished_at=row["finished_at"] or (started_at and started_at + usage.duration_s),
        site=row["site"] or LOCAL,
        pue=row["pue"] or 1.0,
        estimate=estimate,
        prediction=None if grams is None else Prediction(grams, (grams, grams), grams),
        pilot=overhead("pilot"),
        earlier_runs=tuple(filter(None, [overhead("earlier")])),
        actual=None if row["energy_kwh"] is None else usage,
    )
    return _with_move(job, row)


def jobs(table: Table) -> Iterator[Job]:
    unended = {state.value for state in State} - {State.DONE.value}
    table.keep(
        (text.lower() not in unended for text in table.texts("state")), "jobs that have not ended"
    )
    read: Record = {
        **{name: [_GUARD.sub("", text) for text in table.texts(name)] for name in _TEXTS},
        **{name: table.moments(name, *_MOMENTS, needed=name in _NEEDED) for name in _MOMENTS},
        **{
            name: table.numbers(name, quantity, needed=name in _NEEDED or name.endswith("co2_g"))
            for name, quantity in _FIGURES.items()
        },
        **{name: _labels(table, name, METHODS_BEST_FIRST) for name in _METHODS},
        "region": _labels(table, "region", regions.all_regions()),
        "intensity_basis": _labels(table, "intensity_basis", BASIS_WORDS),
    }
    for at, row in enumerate(table.records((), read)):
        if (outcome := row["outcome"]).lower() not in ("", *Outcome):
            raise table.error(at, f"{outcome!r} is not an outcome", f"Give {', '.join(Outcome)}.")
        yield _job(row)
