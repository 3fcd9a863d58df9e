"""Choosing site and window together: a job is planned on each of its sites, and takes the best."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from ecosched.errors import EcoschedError
from ecosched.scheduler.backends.sites import Site, Sites
from ecosched.scheduler.jobs import moves
from ecosched.scheduler.jobs.folder import JobFolder
from ecosched.scheduler.jobs.job import Job, State
from ecosched.scheduler.jobs.moves import siting_of
from ecosched.scheduler.jobs.records import LOCAL, Capacity, Offer
from ecosched.scheduler.planning import placement
from ecosched.scheduler.planning.placement import Columns, SeriesOf

_NO_LIMIT = 10**9
_LEAST_GAIN_TO_MOVE = 2.5  # times --min-saving


def known_sites(sites: Sites) -> dict[str, Site]:
    """A slip in the file must not stall the queue."""
    with suppress(EcoschedError):
        return sites.all()
    return {}


def facts(sites: Sites, jobs: Sequence[Job]) -> list[object]:
    """What the choice rests on, apart from the forecasts."""
    names = sorted({o.site for job in jobs if job.siting for o in job.siting.options} - {LOCAL})
    known = known_sites(sites) if names else {}
    return [[n, sites.is_down(n), known[n].cpus, known[n].gpus] for n in names if n in known]


class Chooser:
    def __init__(
        self,
        sites: Sites,
        folder_of: Callable[[Job], JobFolder],
        series_of: SeriesOf,
        machine: Capacity,
        now: float,
    ) -> None:
        self._sites, self._known = sites, known_sites(sites)
        self._folder_of, self._series_of = folder_of, series_of
        self._machine, self._now = machine, now

    def _place(self, jobs: Sequence[Job], name: str) -> dict[str, Columns]:
        machine = self._machine
        if name != LOCAL:
            site = self._known.get(name)
            gpus = sum(job.gpus for job in jobs) if not site or site.gpus is None else site.gpus
            machine = Capacity((site and site.cpus) or _NO_LIMIT, list(map(str, range(gpus))))
        return placement.place_all(jobs, self._folder_of, self._series_of, machine, self._now, name)

    def _tried(self, job: Job, option: Offer, jobs: Sequence[Job]) -> Offer:
        """The option, with the job's figures there."""
        there = job.with_values(moves.to_site(job, option.site))
        columns = self._place([there if j.key == job.key else j for j in jobs], option.site)
        plan, prediction = (columns.get(job.key, {}).get(key) for key in ("plan", "prediction"))
        return replace(
            option,
            start=plan and plan.segments[0][0],
            co2_g=prediction and prediction.co2_g,
            late=bool(plan and plan.late),
            unreachable=option.site != LOCAL and self._sites.is_down(option.site),
        )

    def _lacks_gpus(self, job: Job, name: str) -> bool:
        site = self._known.get(name)
        present = len(job.request.visible_gpus) if name == LOCAL else site.gpus if site else None
        return present is not None and present < job.gpus

    def _best(self, job: Job, options: Sequence[Offer]) -> str:
        margin_pct = job.request.min_saving_pct * (_LEAST_GAIN_TO_MOVE if job.plan else 1)

        def rank(option: Offer) -> tuple[bool, bool, bool, float, float, bool]:
            stays, hurried = option.site == job.site, job.request.now or option.late
            wait = ((option.start or 0) - self._now) // job.leeway_s if hurried else 0.0
            co2_g = ((option.co2_g or 0) + option.send_co2_g) * max(1 - stays * margin_pct / 100, 0)
            unfit = self._lacks_gpus(job, option.site)
            return unfit, option.unreachable, option.late, wait, co2_g, not stays

        planned = [option for option in options if option.co2_g is not None]
        return min(planned, key=rank).site if planned else job.site

    def _choose(self, job: Job, jobs: Sequence[Job]) -> Columns:
        siting = siting_of(job)
        if job.plan and not job.request.after:  # planning it alone is a quick first look
            alone = [self._tried(job, option, [job]) for option in siting.open_options]
            if self._best(job, alone) == (siting.moving_to or job.site):
                return {}
        tried = {o.site: self._tried(job, o, jobs) for o in siting.open_options}
        best = self._best(job, list(tried.values()))
        siting = replace(siting, options=[tried.get(o.site, o) for o in siting.options])
        if best == job.site or siting.handover:
            return {"siting": replace(siting, moving_to=None if best == job.site else best)}
        return moves.to_site(job.with_values({"siting": siting}), best)

    def _has_a_choice(self, job: Job, reconsider: bool) -> bool:
        if not (job.siting and placement.is_plannable(job) and job.state == State.WAITING):
            return False
        if job.cancel_requested or moves.is_due_there(job, self._now):
            return False
        unsent = job.request.after and not job.siting.handover
        return len(job.siting.open_options) > 1 and bool(reconsider or unsent or not job.plan)

    def _against_first_site(self, job: Job, columns: Columns) -> Columns:
        if not ((plan := columns.get("plan")) and plan.prediction):
            return columns
        if (first := moves.on_first_site(job)) is job or not first.estimate:
            return columns
        span = job.queued_at, job.queued_at + first.estimate.duration_s
        with suppress(EcoschedError):
            run_now_g = first.estimate.energy_kwh * self._series_of(first, *span).mean(*span)
            priced = replace(plan.prediction, run_now_co2_g=run_now_g)
            columns = columns | {"plan": replace(plan, prediction=priced)}
            columns |= {"prediction": priced} if "prediction" in columns else {}
        return columns

    def place_all(self, unfinished: Sequence[Job], reconsider: bool) -> dict[str, Columns]:
        """By key, the columns that change. `reconsider` reopens the choices already made."""
        columns: dict[str, Columns] = {}
        jobs = [
            job.with_values({"state": State.RUNNING}) if moves.is_due_there(job, self._now) else job
            for job in unfinished
        ]
        for index, job in enumerate(jobs):
            if self._has_a_choice(job, reconsider) and (chosen := self._choose(job, jobs)):
                columns[job.key], jobs[index] = chosen, job.with_values(chosen)
        by_key = {job.key: job for job in jobs}
        for name in dict.fromkeys(job.site for job in jobs):
            for key, placed in self._place(jobs, name).items():
                columns[key] = columns.get(key, {}) | self._against_first_site(by_key[key], placed)
        return columns
