"""What reports say about where a job runs. For a job without --site, next to nothing."""

from collections.abc import Sequence
from typing import Any

from ecosched.formats import units
from ecosched.formats.times import iso
from ecosched.reports.figures.view import JobView, known_sum, without_rounding
from ecosched.scheduler.jobs.job import Job, State
from ecosched.scheduler.jobs.records import LOCAL, TRANSFER_KWH_PER_GB, Offer


def baseline(job: Job) -> str:
    return f" on {job.first_site}" if job.siting.offers[1:] else ""


def moved_from(job: Job) -> str | None:
    return job.first_site if job.first_site != job.site else None


def savings(view: JobView) -> dict[str, Any]:
    return {
        "saved_by_waiting_co2_g": view.saved_by_waiting_g,
        "saved_by_moving_co2_g": view.saved_by_moving_g,
        "moved_from": moved_from(view.job),
    }


def saving_split(views: Sequence[JobView]) -> str:
    """To follow the saving of these jobs. Empty where none of them has moved."""
    split = [view for view in views if view.saved_by_moving_g is not None]
    if not (origins := sorted({site for view in split if (site := moved_from(view.job))})):
        return ""
    whole_g = known_sum(view.run_now_co2_g for view in split) or 0
    waiting, moving = (
        units.mass(without_rounding(known_sum(grams) or 0, whole_g))
        for grams in ((v.saved_by_waiting_g for v in split), (v.saved_by_moving_g for v in split))
    )
    return f"; {waiting} by waiting and {moving} by moving from {', '.join(origins)}"


def state(job: Job, text: str) -> str:
    if job.site == LOCAL or job.state == State.DONE:
        return text
    return f"{job.site} unreachable" if job.siting.unreachable else f"{text} on {job.site}"


def chosen_delay_s(job: Job) -> float | None:
    if not (job.siting.offers and job.started_at and job.planned_start):
        return None
    return max(job.planned_start - job.queued_at, 0.0)


def start_and_co2(job: Job, offer: Offer) -> tuple[float | None, float | None]:
    if offer.site == job.site and job.expected:
        return job.planned_start, job.expected.co2_g
    return offer.start, offer.co2_g


def _offer_document(job: Job, offer: Offer) -> dict[str, Any]:
    (start, co2_g), estimate = start_and_co2(job, offer), job.estimate_on(offer)
    return {
        "site": offer.site,
        "region": offer.source.region,
        "pue": offer.pue,
        "planned_start": start and iso(start),
        "duration_s": estimate and estimate.duration_s,
        "energy_kwh": estimate and estimate.energy_kwh,
        "co2_g": co2_g,
        "send_co2_g": offer.send_co2_g,
        "piloted": offer.piloted,
        "misses_deadline": offer.late,
        "unreachable": offer.unreachable,
    }


def document(job: Job) -> dict[str, Any]:
    siting, moved = job.siting, job.transfer
    figures = {"bytes": moved.size_bytes, "energy_kwh": moved.energy_kwh, "co2_g": moved.co2_g}
    return {
        "site": job.site,
        "sites": [_offer_document(job, offer) for offer in siting.offers],
        "unreachable": siting.unreachable,
        "handed_over": job.is_handed_over,
        "moving_to": siting.moving_to,
        "slurm_job_id": siting.slurm_id,
        "chosen_delay_s": chosen_delay_s(job),
        "queue_wait_s": siting.queue_wait_s,
        "transfer": figures | {"method": "modelled"} if moved.size_bytes else None,
        "node_energy_kwh": siting.node_energy_kwh or None,
    }


def facts(job: Job) -> list[tuple[str, str]]:
    if not (siting := job.siting).offers:
        return []
    where = job.site + (f", Slurm job {siting.slurm_id}" if siting.slurm_id else "")
    if job.state != State.DONE:
        remarks = [
            siting.unreachable and f"Unreachable, so this may be out of date: {siting.unreachable}",
            siting.moving_to and f"It moves to {siting.moving_to} once {job.site} gives it up.",
            siting.hindrance,
        ]
        where = "\n".join([where, *filter(None, remarks)])
    found = [("Site", where)]
    if (delay_s := chosen_delay_s(job)) is not None and siting.queue_wait_s is not None:
        queue = "Slurm's queue" if siting.slurm_id else "the site's queue"
        waits = f"{units.duration(delay_s)} by plan, then {units.duration(siting.queue_wait_s)}"
        found.append(("Waited", f"{waits} in {queue}"))
    if len(siting.node_energy_kwh) > 1:
        nodes = sorted(siting.node_energy_kwh.items())
        found.append(("Nodes", ", ".join(f"{n} {units.energy(kwh)}" for n, kwh in nodes)))
    if (moved := job.transfer).size_bytes:
        cost = f"{units.energy(moved.energy_kwh)}, {units.mass(moved.co2_g)} CO2"
        how = f"modelled at {TRANSFER_KWH_PER_GB:g} kWh/GB"
        found.append(("Transfer", f"{units.size(moved.size_bytes)}: {cost}, {how}"))
    return found
