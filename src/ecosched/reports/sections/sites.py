"""What reports say about where a job runs. For a job without --site, next to nothing."""

from typing import Any

from ecosched.formats import units
from ecosched.formats.times import iso
from ecosched.scheduler.jobs import moves
from ecosched.scheduler.jobs.job import Job, State
from ecosched.scheduler.jobs.records import LOCAL, TRANSFER_KWH_PER_GB, Offer, Siting, Transfer


def transfer(job: Job) -> Transfer:
    """What has travelled, and what is yet to be sent."""
    if not job.siting:
        return Transfer()
    so_far, option = job.siting.transfer, job.siting.option(job.site)
    if job.state == State.DONE:
        return so_far
    return Transfer(so_far.size_bytes + option.send_bytes, so_far.co2_g + option.send_co2_g)


def transfer_co2_g(job: Job) -> float:
    return transfer(job).co2_g


def baseline(job: Job) -> str:
    several = job.siting and len(job.siting.options) > 1
    return f" on {job.siting.options[0].site}" if job.siting and several else ""


def state(job: Job, text: str) -> str:
    if job.site == LOCAL or not job.siting or job.state == State.DONE:
        return text
    return f"{job.site} unreachable" if job.siting.unreachable else f"{text} on {job.site}"


def chosen_delay_s(job: Job) -> float | None:
    if not (job.siting and job.started_at and job.planned_start):
        return None
    return max(job.planned_start - job.queued_at, 0.0)


def is_handed_over(job: Job) -> bool:
    """Its site will start it on plan with no further word from here."""
    handover = job.siting and job.siting.handover
    return bool(handover and handover.told is not None and handover.told == job.planned_start)


def start_and_co2(job: Job, option: Offer) -> tuple[float | None, float | None]:
    if option.site == job.site and job.expected:
        return job.planned_start, job.expected.co2_g
    return option.start, option.co2_g


def _option_document(job: Job, option: Offer) -> dict[str, Any]:
    (start, co2_g), estimate = start_and_co2(job, option), moves.estimate_on(job, option)
    return {
        "site": option.site,
        "region": option.source.region,
        "pue": option.pue,
        "planned_start": start and iso(start),
        "duration_s": estimate and estimate.duration_s,
        "energy_kwh": estimate and estimate.energy_kwh,
        "co2_g": co2_g,
        "send_co2_g": option.send_co2_g,
        "piloted": option.piloted,
        "misses_deadline": option.late,
        "unreachable": option.unreachable,
    }


def document(job: Job) -> dict[str, Any]:
    siting, moved = job.siting or Siting([]), transfer(job)
    figures = {"bytes": moved.size_bytes, "energy_kwh": moved.energy_kwh, "co2_g": moved.co2_g}
    return {
        "site": job.site,
        "sites": [_option_document(job, option) for option in siting.options],
        "unreachable": siting.unreachable,
        "handed_over": is_handed_over(job),
        "moving_to": siting.moving_to,
        "slurm_job_id": siting.slurm_id,
        "chosen_delay_s": chosen_delay_s(job),
        "queue_wait_s": siting.queue_wait_s,
        "transfer": figures | {"method": "modelled"} if moved.size_bytes else None,
        "node_energy_kwh": siting.node_energy_kwh or None,
    }


def facts(job: Job) -> list[tuple[str, str]]:
    if not (siting := job.siting):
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
    if (moved := transfer(job)).size_bytes:
        cost = f"{units.energy(moved.energy_kwh)}, {units.mass(moved.co2_g)} CO2"
        how = f"modelled at {TRANSFER_KWH_PER_GB:g} kWh/GB"
        found.append(("Transfer", f"{units.size(moved.size_bytes)}: {cost}, {how}"))
    return found
