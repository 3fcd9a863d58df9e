"""Where a job's intensities came from, in words and as JSON."""

from typing import Any

from ecosched.data.grid import Source
from ecosched.data.series import Series
from ecosched.times import iso

_BASES = {"lifecycle": "life-cycle"}


def grid_line(source: Source) -> str:
    place = f"{source.region} ({source.region_name}): " if source.region else ""
    basis = f", {_BASES.get(source.basis, source.basis)}" if source.basis else ""
    return f"{place}{source.description}{basis}"


def caveats(source: Source) -> list[str]:
    """What a report on a run must say about the intensities that priced it."""
    if source.kind in ("typical", "annual"):
        return ["CO2 rests on average intensity, not on what the grid did during this run."]
    return []


def source_document(source: Source) -> dict[str, Any]:
    return {"source": source.description, "kind": source.kind, "basis": source.basis}


def grid_document(source: Source, series: Series) -> dict[str, Any]:
    slots = [{"start": iso(a), "end": iso(b), "g_per_kwh": g} for a, b, g in series.slots()]
    described = source_document(source)
    return {"region": source.region, **described, "notes": source.notes, "slots": slots}
