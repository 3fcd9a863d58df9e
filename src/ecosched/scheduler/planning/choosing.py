"""Choosing site and window together: a job is planned on each of its sites, and takes the best."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from math import inf

from ecosched.errors import EcoschedError
from ecosched.scheduler.jobs.job import Job, State
from ecosched.scheduler.jobs.records import Hurry, Offer
from ecosched.scheduler.planning import placement
from ecosched.scheduler.planning.model import Capacity
from ecosched.scheduler.planning.placement import SeriesOf
from ecosched.system.home import Home

CapacityOf = Callable[[str], Capacity]
_LEAST_GAIN_TO_MOVE = 2.5  # times --min-saving


class Chooser:
    def __init__(
        self, home: Home, capacity_of: CapacityOf, series_of: SeriesOf, now: float
    ) -> None:
        self._home, self._series_of, self._now = home, series_of, now
        self._capacity_of = cache(capacity_of)

    def _place(self, jobs: Sequence[Job], site: str, only_arrivals: bool = False) -> dict[str, Job]:
        about = self._capacity_of(site), self._series_of, self._now, only_arrivals
        return placement.place_all(self._home, jobs, site, *about)

    def _is_due_there(self, job: Job) -> bool:
        """Its site has it and its time has come, so it has started or is in the site's queue."""
        held = job.siting.handover and job.state == State.WAITING and job.plan
        return bool(held and job.planned_start and job.planned_start <= self._now)

    def _tried(self, job: Job, offer: Offer, jobs: Sequence[Job]) -> Offer:
        """The offer, with the job's figures there."""
        there = job.on_site(offer.site)
        placed = self._place([there if j.key == job.key else j for j in jobs], offer.site)
        there = placed.get(job.key, there)
        capacity = self._capacity_of(offer.site)
        unreachable, soonest = capacity.unreachable, self._now + capacity.usual_wait_s
        is_slow = bool(capacity.usual_wait_s) and soonest + job.longest_s > (there.deadline or inf)
        is_first_look = offer.start is None
        return replace(
            offer,
            unfit=offer.unfit or self._lacks_gpus(job, offer) or (unreachable and is_first_look),
            start=max(there.plan.segments[0][0], soonest) if there.plan else None,
            co2_g=there.prediction.co2_g if there.prediction else None,
            late=bool(there.plan and there.plan.late) or is_slow,
            unreachable=unreachable,
        )

    def _lacks_gpus(self, job: Job, offer: Offer) -> bool:
        capacity = self._capacity_of(offer.site)
        gpus = capacity.gpus if capacity.has_own_queue else len(job.captured.visible_gpus)
        return gpus < job.gpus

    def _best(self, job: Job, offers: Sequence[Offer]) -> str:
        margin_pct = job.spec.min_saving_pct * (_LEAST_GAIN_TO_MOVE if job.plan else 1)

        def rank(offer: Offer) -> tuple[bool, bool, bool, float, float, bool]:
            stays, hurried = offer.site == job.site, job.hurry != Hurry.NONE or offer.late
            hurried = hurried or bool(job.estimate and job.estimate.at_least)
            wait = ((offer.start or 0) - self._now) // job.leeway_s if hurried else 0.0
            co2_g = ((offer.co2_g or 0) + offer.send_co2_g) * max(1 - stays * margin_pct / 100, 0)
            shut = offer.unreachable or offer.full
            return self._lacks_gpus(job, offer), shut, offer.late, wait, co2_g, not stays

        planned = [offer for offer in offers if offer.co2_g is not None]
        return min(planned, key=rank).site if planned else job.site

    def _choose(self, job: Job, jobs: Sequence[Job]) -> Job:
        siting = job.siting
        if job.plan and not job.spec.after:  # planning it alone is a quick first look
            alone = [self._tried(job, offer, [job]) for offer in siting.open_offers]
            if self._best(job, alone) == (siting.moving_to or job.site):
                return job
        tried = {offer.site: self._tried(job, offer, jobs) for offer in siting.open_offers}
        best = self._best(job, list(tried.values()))
        offers = tuple(tried.get(offer.site, offer) for offer in siting.offers)
        siting = replace(siting, offers=offers, moving_to=None if best == job.site else best)
        job = replace(job, siting=siting)
        return job.on_site(best) if siting.moving_to and not siting.handover else job

    def _has_a_choice(self, job: Job, reconsider: bool) -> bool:
        if not (job.siting.offers and placement.is_plannable(job) and job.state == State.WAITING):
            return False
        unsent = job.spec.after and not job.siting.handover
        is_open = len(job.siting.open_offers) > 1 and not job.cancel_requested
        return is_open and bool(reconsider or unsent or not job.plan)

    def _against_first_site(self, job: Job) -> Job:
        plan, first = job.plan, job.on_first_site()
        if first is job or not (plan and plan.prediction and first.estimate):
            return job
        span = job.queued_at, job.queued_at + first.estimate.duration_s
        with suppress(EcoschedError):
            run_now_g = first.estimate.energy_kwh * self._series_of(first, *span).mean(*span)
            there_g = plan.prediction.run_now_there_co2_g
            there_g = plan.prediction.run_now_co2_g if there_g is None else there_g
            priced = replace(plan.prediction, run_now_co2_g=run_now_g, run_now_there_co2_g=there_g)
            first_priced = priced if job.prediction is plan.prediction else job.prediction
            job = replace(job, plan=replace(plan, prediction=priced), prediction=first_priced)
        return job

    def place_all(
        self, unfinished: Sequence[Job], reconsider: bool, only_arrivals: bool
    ) -> dict[str, Job]:
        """By key, the jobs whose place changes. `reconsider` reopens the choices already made."""
        changed: dict[str, Job] = {}
        jobs = [replace(j, state=State.RUNNING) if self._is_due_there(j) else j for j in unfinished]
        for index, job in enumerate(jobs):
            if self._has_a_choice(job, reconsider) and (chosen := self._choose(job, jobs)) != job:
                changed[job.key] = jobs[index] = chosen
        for site in dict.fromkeys(job.site for job in jobs):
            placed = self._place(jobs, site, only_arrivals)
            changed |= {key: self._against_first_site(job) for key, job in placed.items()}
        return changed
