"""Where a job's intensities came from, in words and as JSON."""

from typing import Any

from ecosched.data import slots
from ecosched.data.series import Series
from ecosched.data.slots import Origin
from ecosched.data.sources import BASIS_WORDS, Source, is_settled, share_heard
from ecosched.formats.times import clock, iso

_ORIGINS = {
    Origin.OBSERVED: "observed",
    Origin.ESTIMATED: "the service's estimate after the fact",
    Origin.FORECAST: "the service's forecast",
    Origin.MODELLED: "our own forecast",
    Origin.HELD: "held across a gap",
    Origin.FILE: "your file",
}


def basis_words(basis: str | None) -> str:
    return BASIS_WORDS.get(basis or "", basis or "")


def grid_line(source: Source, dated: bool = True) -> str:
    place = f"{source.region} ({source.region_name}): " if source.region else ""
    issued = dated and source.issued_at and not is_settled(source)
    as_of = f", as of {clock(source.issued_at or 0, '%a %d %b %H:%M %Z')}" if issued else ""
    description = _title(source) if is_settled(source) else source.description
    basis = f", {basis_words(source.basis)}" if source.basis else ""
    return f"{place}{description}{as_of}{basis}"


def _title(source: Source) -> str:
    from ecosched.data.services import SERVICES  # slow to load

    service = SERVICES.get(source.service or "")
    return service.title if service else source.description


def _what_priced_it(source: Source) -> str | None:
    settlement, title = source.settlement, _title(source)
    if source.kind == "history":
        return "CO2 rests on our forecast, not on what the grid did during this run."
    if source.kind not in ("live", "typical", "annual"):
        return None
    if settlement and is_settled(source):
        how = "estimated after the run" if Origin.ESTIMATED in settlement.shares else "observed"
        revision = "" if settlement.final else " It may still revise its figures."
        return f"CO2 is settled with the intensity that {title} {how}.{revision}"
    if source.kind != "live":
        text = "CO2 rests on average intensity, not on what the grid did during this run."
    elif share := share_heard(source):
        text = f"CO2 is settled for {min(share, 0.99):.0%} of the run; the rest is a forecast."
    else:
        text = "CO2 rests on a forecast, not on what the grid did during this run."
    if not source.service or source.offline or (settlement and settlement.final):
        return text
    return f"{text} `ecosched report` settles it once {title} has the figures."


def caveats(source: Source) -> list[str]:
    """What a report on a run must say about the intensities that priced it."""
    return [text] if (text := _what_priced_it(source)) else []


def origin_lines(source: Source, series: Series) -> list[str]:
    """Where each stretch of a series came from, if they differ."""
    stretches: list[tuple[str, float]] = []
    for slot in slots.of_series(series, source.kind) if series.origins else []:
        if slot.origin != Origin.HELD and (not stretches or stretches[-1][0] != slot.origin):
            stretches.append((slot.origin, slot.start))
    lines = [f"{_ORIGINS[Origin(origin)]} from {clock(at, '%a %H:%M')}" for origin, at in stretches]
    return lines if len(lines) <= 5 else [*lines[:4], "and more; --json has each slot's origin"]


def source_document(source: Source) -> dict[str, Any]:
    live = source.kind == "live"
    return {
        "source": source.description,
        "kind": source.kind,
        "basis": source.basis,
        "service": source.service if live else None,
        "issued_at": iso(source.issued_at) if source.issued_at else None,
        "fallback": source.fallback,
        "settled": is_settled(source),
        "origins": source.settlement.shares if source.settlement else None,
    }


def grid_document(source: Source, series: Series) -> dict[str, Any]:
    listed = [
        {"start": iso(start), "end": iso(end), "g_per_kwh": g_per_kwh, "origin": origin}
        for start, end, g_per_kwh, origin in slots.of_series(series, source.kind)
    ]
    described = source_document(source)
    del described["settled"], described["origins"]
    return {"region": source.region, **described, "notes": source.notes, "slots": listed}
