"""What all kinds of history share: their quantities, and the job that a run becomes."""

import uuid
from dataclasses import replace

from ecosched.data.regions import Region
from ecosched.data.sources import Source
from ecosched.formats import numbers, times
from ecosched.formats.tables.cells import Quantity
from ecosched.scheduler.jobs.job import Job, Kind, Outcome, State
from ecosched.scheduler.jobs.records import Usage
from ecosched.scheduler.jobs.spec import JobSpec

COUNT = Quantity("a number of 0 or more", "Fix the cell. Nothing was imported.", None, 0, 1e9)
SECONDS = replace(COUNT, parse=times.parse_duration)
KWH = replace(COUNT, parse=numbers.parse_kwh)
GRAMS = replace(COUNT, parse=numbers.parse_grams, high=1e12)

OURS = "Imported from ecosched."
# A job's fingerprint says how else than by its key a run can be known.
PART_OF = "part of "  # and the key of the whole run
NO_ID = "no id"


def as_uuid(text: str) -> uuid.UUID:
    try:
        return uuid.UUID(text)
    except ValueError:
        return uuid.uuid5(uuid.NAMESPACE_OID, text)


def source_of(usage: Usage, description: str, basis: str | None, region: Region | None) -> Source:
    """For a run that comes priced: the mean intensity that its figures imply."""
    mean = usage.co2_g / usage.energy_kwh if usage.energy_kwh and usage.co2_g is not None else None
    code, name = (region.code, region.name) if region else (None, None)
    return Source("constant", description, basis, code, name, mean)


def finished_job(identity: str, tool: str, spec: JobSpec, source: Source, usage: Usage) -> Job:
    return Job(
        key=as_uuid(identity).hex,
        kind=Kind.IMPORTED,
        spec=spec,
        source=source,
        state=State.DONE,
        outcome=Outcome.SUCCEEDED,
        reason=f"Imported from {tool}.",
        submitted_at=usage.started_at,
        queued_at=usage.started_at,
        started_at=usage.started_at,
        finished_at=usage.started_at + usage.duration_s + usage.paused_s,
        gpus=usage.gpus_used,
        actual=usage,
    )
