"""The columns that put a job on one of its sites. Pure."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ecosched.scheduler.jobs.job import Job, State
from ecosched.scheduler.jobs.records import LOCAL, Estimate, Offer, Siting, Usage

Columns = dict[str, Any]


def siting_of(job: Job) -> Siting:
    assert job.siting
    return job.siting


def with_option(siting: Siting, site: str, **changes: Any) -> Siting:
    options = [replace(o, **changes) if o.site == site else o for o in siting.options]
    return replace(siting, options=options)


def is_due_there(job: Job, now: float) -> bool:
    """Its site has it and its time has come, so it has started or stands in the site's queue."""
    held = job.siting and job.siting.handover and job.state == State.WAITING and job.plan
    return bool(held and job.planned_start and job.planned_start <= now)


def estimate_on(job: Job, option: Offer) -> Estimate | None:
    if option.estimate or not job.estimate:
        return option.estimate
    factor, (low, high) = option.pue / job.request.pue, job.estimate.energy_range_kwh
    return replace(
        job.estimate,
        energy_kwh=job.estimate.energy_kwh * factor,
        energy_range_kwh=(low * factor, high * factor),
    )


def to_site(job: Job, site: str) -> Columns:
    """Only for a job that no site holds."""
    siting = with_option(siting_of(job), job.site, source=job.source)
    option = siting.option(site)
    return {
        "site": site,
        "source": option.source,
        "request": replace(job.request, pue=option.pue),
        "estimate": None if job.state == State.PILOTING else estimate_on(job, option),
        "siting": replace(siting, moving_to=None, unreachable=None, hindrance=None, slurm_id=None),
        **dict.fromkeys(("plan", "planned_start", "prediction")),
    }


def on_first_site(job: Job) -> Job:
    """The job as savings are counted against it."""
    first = job.siting.options[0].site if job.siting else job.site
    return job if first == job.site else job.with_values(to_site(job, first))


def with_alternatives(jobs: Sequence[Job]) -> list[Job]:
    """The jobs, and a stand-in for each live forecast that might yet draw one to another site."""
    found = {
        (option.source.service, option.source.area, option.source.offline): (job, option.site)
        for job in jobs
        if job.siting and job.state == State.WAITING
        for option in job.siting.open_options
        if option.site != job.site and option.source.kind == "live"
    }
    return [*jobs, *(job.with_values(to_site(job, site)) for job, site in found.values())]


def _both(earlier: Usage | None, latest: Usage) -> Usage:
    if not earlier:
        return latest
    known = earlier.co2_g is not None and latest.co2_g is not None
    return replace(
        latest,
        duration_s=earlier.duration_s + latest.duration_s,
        cpu_s=earlier.cpu_s + latest.cpu_s,
        energy_kwh=earlier.energy_kwh + latest.energy_kwh,
        co2_g=(earlier.co2_g or 0) + (latest.co2_g or 0) if known else None,
        components={},
    )


def after_pilot(job: Job, values: Columns) -> Columns:
    """A pilot's columns, added to those before it. The state is set if another is to follow."""
    siting = siting_of(job)
    values = values | {"pilot": _both(job.pilot, values["pilot"]) if values["pilot"] else job.pilot}
    if "state" in values:
        return values
    own = values["estimate"] if siting.pilot_each else None
    siting = with_option(siting, job.site, piloted=True, estimate=own)
    left = [o.site for o in siting.open_options if not (o.piloted or o.unreachable)]
    if not (siting.pilot_each and left):
        return values | {"siting": siting}
    following = to_site(job.with_values({"siting": siting}), left[0])
    return values | following | {"state": State.PILOTING, "reason": "", "run_name": None}


def for_retry(siting: Siting, estimates_anew: bool) -> Siting:
    options = [
        replace(o, estimate=None, piloted=False) if estimates_anew else o for o in siting.options
    ]
    return replace(siting, options=options, slurm_id=None, queue_wait_s=None, node_energy_kwh={})


def runs_only_elsewhere(job: Job) -> bool:
    return bool(job.siting and all(option.site != LOCAL for option in job.siting.options))
