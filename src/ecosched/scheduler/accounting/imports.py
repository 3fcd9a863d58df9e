"""Other trackers' runs as finished jobs. A run's own id is its key, so it comes in only once."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from ecosched.data import regions
from ecosched.data.peers import PeerRun
from ecosched.data.sources import Source
from ecosched.scheduler.jobs import transitions
from ecosched.scheduler.jobs.job import Job, Kind, Outcome, State
from ecosched.scheduler.jobs.records import Component, Usage, Work
from ecosched.scheduler.jobs.spec import JobSpec
from ecosched.scheduler.jobs.store import Store
from ecosched.system import atomic, locks

_AT_A_TIME = 500  # so that the daemon never waits long for the store
_ROUNDING_S = 1.0  # that a spreadsheet may have done


@dataclass
class Imported:
    added: int = 0
    updated: int = 0
    known: int = 0


def _as_uuid(text: str) -> uuid.UUID:
    try:
        return uuid.UUID(text)
    except ValueError:
        return uuid.uuid5(uuid.NAMESPACE_OID, text)


def run_id(job: Job) -> uuid.UUID:
    """What exports call a job, and so what marks it when one is imported again."""
    return _as_uuid(job.key)


@cache
def _country(code: str) -> regions.Region | None:
    countries = (region for region in regions.all_regions().values() if region.kind == "country")
    return next((c for c in countries if code in (c.code, *c.other_names[:1])), None)


def _job(run: PeerRun) -> Job:
    place = _country(run.country)
    code, name = (place.code, place.name) if place else (None, None)
    priced = run.co2_g is not None and run.energy_kwh
    g_per_kwh = (run.co2_g or 0) / run.energy_kwh if priced else None
    # The weakest claim, since neither tool records which figures came from a sensor.
    detail = f"{run.tool}'s figure, which may have been measured"
    usage = Usage(
        started_at=run.started_at,
        duration_s=run.duration_s,
        cpu_s=0.0,
        energy_kwh=run.energy_kwh,
        components={k: Component(kwh, "modelled", detail) for k, kwh in run.components.items()},
        co2_g=run.co2_g,
        run_now_co2_g=None,
        notes=[f"These are {run.tool}'s figures, as imported. It does not record how a run ended."],
        gpus_used=run.gpus,
        work=Work(epochs=run.epochs) if run.epochs else None,
    )
    return Job(
        key=_as_uuid(run.identity).hex,
        kind=Kind.IMPORTED,
        spec=JobSpec(name=run.name, project=run.project),
        pue=run.pue or 1.0,
        source=Source("constant", f"as priced by {run.tool}", None, code, name, g_per_kwh),
        state=State.DONE,
        outcome=Outcome.SUCCEEDED,
        reason=f"Imported from {run.tool}.",
        submitted_at=run.started_at,
        queued_at=run.started_at,
        started_at=run.started_at,
        finished_at=run.started_at + run.duration_s,
        gpus=run.gpus,
        actual=usage,
    )


def _replaces(new: PeerRun, old: Job, correct_times: bool) -> bool:
    if not (old.kind == Kind.IMPORTED and old.actual):
        return False
    moved = abs(new.started_at - old.submitted_at) > 60
    as_long = new.duration_s + _ROUNDING_S >= old.actual.duration_s
    went_on = new.duration_s > old.actual.duration_s + _ROUNDING_S
    return went_on or (correct_times and moved and as_long)


def bring_in(store: Store, runs: Sequence[PeerRun], correct_times: bool = False) -> Imported:
    """A known run is updated only if it has gone on since, or to correct its times."""
    counts = Imported()
    with locks.holding(atomic.make_private_dir(store.home.state) / "import.lock"):
        stored = {run_id(job): job for job in store.jobs(finished_too=True)}
        for at in range(0, len(runs), _AT_A_TIME):
            with store.transaction():
                for run in runs[at : at + _AT_A_TIME]:
                    if (old := stored.get(_as_uuid(run.identity))) is None:
                        job = _job(run)
                        stored[run_id(job)] = store.add(job, job.reason)
                        counts.added += 1
                    elif _replaces(run, old, correct_times):
                        stored[run_id(old)] = store.apply(transitions.reimported(old, _job(run)))
                        counts.updated += 1
                    else:
                        counts.known += 1
    return counts
