"""Our own `report --csv`, as another member of a lab exported it."""

import re
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from ecosched.data import regions
from ecosched.data.sources import BASIS_WORDS, Source
from ecosched.formats.tables.cells import Quantity, spellings
from ecosched.formats.tables.reader import Layout
from ecosched.formats.tables.table import Table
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

_PARTS = ("cpu", "gpu", "ram")
_SAVING = replace(GRAMS, what="a number", low=-GRAMS.high)
_NEEDED = ("submitted_at", "duration_s", "energy_kwh", "co2_g")
_MOMENTS = ("submitted_at", "started_at", "finished_at")
_TEXTS = (
    *("id", "run_id", "user", "name", "project", "site", "moved_from", "region", "state"),
    *(
        "outcome",
        "params",
        "intensity_source",
        "intensity_basis",
        *(f"{part}_method" for part in _PARTS),
    ),
)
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
    {name: "|".join(spellings(name)) for name in (*_MOMENTS, *_TEXTS, *_FIGURES)},
    _NEEDED,
    "Give the file that `ecosched report --csv` wrote.",
    "ecosched",
)

_Texts = dict[str, str]
_Figures = dict[str, float | None]


def _source(texts: _Texts, figures: _Figures) -> Source:
    known, basis = regions.all_regions(), texts["intensity_basis"] or None
    region = known.get(texts["region"]) or known.get(texts["region"].upper())
    words = re.sub(r"^\S+ \(.*?\): ", "", texts["intensity_source"]).removeprefix("as exported: ")
    words = words.removesuffix(f", {BASIS_WORDS.get(basis or '', basis)}") or "no source named"
    kwh, grams = figures["energy_kwh"], figures["co2_g"]
    code, name = (region.code, region.name) if region else (None, None)
    mean = grams / kwh if kwh and grams is not None else None
    return Source("constant", f"as exported: {words}", basis and basis.lower(), code, name, mean)


def _params(text: str) -> dict[str, str]:
    try:
        return msgspec.json.decode(text, type=dict[str, str])
    except msgspec.DecodeError:
        return {}


def _usage(texts: _Texts, figures: _Figures, started_at: float) -> Usage:
    duration_s, epochs, steps = figures["duration_s"] or 0.0, figures["epochs"], figures["steps"]
    peaks = (figures[name] for name in ("peak_memory_bytes", "peak_gpu_memory_bytes"))
    memory, gpu_memory = (None if peak is None else int(peak) for peak in peaks)
    parts = {
        part: Component(kwh, texts[f"{part}_method"].lower() or "modelled")
        for part in _PARTS
        if (kwh := figures[f"{part}_energy_kwh"]) is not None
    }
    return Usage(
        started_at,
        duration_s,
        0.0,
        figures["energy_kwh"] or 0.0,
        parts,
        figures["co2_g"],
        figures["run_now_co2_g"],
        ["These figures are from an export, as they stood when it was made."],
        paused_s=figures["paused_s"] or 0.0,
        gpus_used=round((figures["gpu_hours"] or 0) * HOUR_S / duration_s) if duration_s else 0,
        peak_memory_bytes=memory,
        peak_gpu_memory_bytes=gpu_memory,
        work=Work(epochs, steps) if epochs or steps else None,
    )


def _with_move(job: Job, texts: _Texts, figures: _Figures) -> Job:
    """Reports work savings out, so this restores what they were worked out from."""
    saved_g, by_moving_g = figures["saved_co2_g"], figures["saved_by_moving_co2_g"]
    run, origin = job.actual, texts["moved_from"]
    if not origin and job.site != LOCAL and by_moving_g is None:
        origin = "an unnamed site"  # version 0.1 did not tell waiting from moving
    if not (origin and run and saved_g is not None and run.run_now_co2_g is not None):
        return job
    sent_g = run.run_now_co2_g - (run.co2_g or 0) - (figures["pilot_co2_g"] or 0) - saved_g
    there_g = None if by_moving_g is None else run.run_now_co2_g - by_moving_g - sent_g
    offers = tuple(Offer(site, job.source, job.pue) for site in (origin, job.site))
    siting = Siting(offers, transfer=Transfer(0, sent_g))
    return replace(job, siting=siting, actual=replace(run, run_now_there_co2_g=there_g))


def _job(texts: _Texts, figures: _Figures, moments: list[float | None]) -> Job:
    submitted_at, started_at, finished_at = moments[0] or 0.0, moments[1], moments[2]
    usage = _usage(texts, figures, started_at or submitted_at)

    def overhead(of: str) -> Usage | None:
        kwh, grams = figures[f"{of}_energy_kwh"], figures[f"{of}_co2_g"]
        return None if kwh is None else Usage(submitted_at, 0.0, 0.0, kwh, {}, grams, None)

    seconds, kwh, grams = (figures[f"predicted_{name}"] for name in _NEEDED[1:])
    estimate = None
    if seconds is not None and kwh is not None:
        estimate = Estimate(seconds, (seconds, seconds), kwh, (kwh, kwh), "As exported.")
    identity = texts["run_id"].lower() or f"{texts['id']} {texts['name']} {int(submitted_at)}"
    spec = JobSpec(name=texts["name"] or "job", project=texts["project"] or None)
    job = replace(
        runs.finished_job(identity, LAYOUT.kind, spec, _source(texts, figures), usage),
        fingerprint=None if texts["run_id"] else runs.NO_ID,
        captured=Captured(user=texts["user"] or None, params=_params(texts["params"])),
        attempt=int(figures["attempts"] or 1),
        outcome=Outcome(texts["outcome"].lower() or Outcome.SUCCEEDED),
        submitted_at=submitted_at,
        queued_at=submitted_at,
        started_at=started_at,
        finished_at=finished_at or (started_at and started_at + usage.duration_s),
        site=texts["site"] or LOCAL,
        pue=figures["pue"] or 1.0,
        estimate=estimate,
        prediction=None if grams is None else Prediction(grams, (grams, grams), grams),
        pilot=overhead("pilot"),
        earlier_runs=tuple(filter(None, [overhead("earlier")])),
        actual=None if figures["energy_kwh"] is None else usage,
    )
    return _with_move(job, texts, figures)


def jobs(table: Table) -> Iterator[Job]:
    unended = {state.value for state in State} - {State.DONE.value}
    table.keep(
        (text.lower() not in unended for text in table.texts("state")), "jobs that have not ended"
    )
    # The export puts an apostrophe before text that a spreadsheet would take for a formula.
    texts = {
        name: [re.sub(r"^'(?=\s*[=+@-])", "", t) for t in table.texts(name)] for name in _TEXTS
    }
    figures = {
        name: table.numbers(name, quantity, needed=name in _NEEDED or name.endswith("co2_g"))
        for name, quantity in _FIGURES.items()
    }
    for row, moments in enumerate(table.moments_by_row(*_MOMENTS)):
        if (outcome := texts["outcome"][row]).lower() not in ("", *Outcome):
            raise table.error(row, f"{outcome!r} is not an outcome", f"Give {', '.join(Outcome)}.")
        its_texts = {name: column[row] for name, column in texts.items()}
        yield _job(its_texts, {name: column[row] for name, column in figures.items()}, moments)
