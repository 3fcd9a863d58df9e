"""Writing a site's news into its jobs' rows. Silence changes no job's state."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ecosched.formats import units
from ecosched.scheduler.admission import offers
from ecosched.scheduler.backends.far.slurm import ending_in_words
from ecosched.scheduler.backends.sites import Sites
from ecosched.scheduler.backends.transport import Message
from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.jobs import moves
from ecosched.scheduler.jobs.job import Job, Outcome, State
from ecosched.scheduler.jobs.moves import siting_of
from ecosched.scheduler.jobs.records import LOCAL, Handover, Siting, Transfer
from ecosched.scheduler.sites import couriers, mirroring
from ecosched.system import atomic
from ecosched.tracker.records import RunResult, from_stored

_NO_REASON = (None, "None", "BeginTime")
_NOT_AGAIN = "It was not started again; check its logs, then use `ecosched retry`."


class Parcel(NamedTuple):
    """A job whose files and order were sent."""

    job: Job
    name: str
    files_as_of: float
    sent_bytes: int
    failure: str | None = None


class Ledger:
    def __init__(self, queue: Queue, site: str) -> None:
        self._queue, self._store, self._site = queue, queue.store, site

    def _jobs(self) -> dict[str, Job]:
        live = self._store.live()
        return {j.key: j for j in live if j.site == self._site and couriers.is_served(j)}

    def _note(self, job: Job, why: str | None = None, **changes: Any) -> Job:
        siting = replace(siting_of(job), **changes)
        return job if siting == job.siting else self._store.change(job, why, siting=siting)

    def _note_trouble(self, trouble: str | None) -> None:
        for job in self._jobs().values():
            if bool(trouble) != bool(siting_of(job).unreachable):
                how = f"is unreachable: {trouble}" if trouble else "answers again."
                job = self._note(job, f"{self._site} {how}", unreachable=trouble)
            if trouble and job.state == State.PILOTING and not siting_of(job).handover:
                self._pilot_elsewhere(job)

    def _pilot_elsewhere(self, job: Job) -> None:
        sites, siting = Sites(self._queue.home), siting_of(job)
        others = (o for o in siting.open_options if o.site != self._site and not o.piloted)
        if other := next((o for o in others if o.site == LOCAL or not sites.is_down(o.site)), None):
            values = moves.to_site(job, other.site)
            values["siting"] = moves.with_option(values["siting"], self._site, unreachable=True)
            self._store.change(job, f"Its pilot goes to {other.site} instead.", **values)

    def record_silence(self, cause: str) -> None:
        with self._queue.exclusive(), self._store.transaction():
            self._note_trouble(cause)

    def record(
        self, parcels: Sequence[Parcel], held: Mapping[str, Job], reply: Message
    ) -> list[str]:
        """Returns the runs that the site may now forget."""
        done_with = []
        with self._queue.exclusive(), self._store.transaction():
            self._note_trouble(reply["trouble"])
            self._replan_if_missed(parcels)
            jobs = self._jobs()
            for parcel in parcels:
                if not self._accept(jobs.get(parcel.job.key), parcel):
                    done_with.append(parcel.name)
            for name, asked in held.items():
                news = reply["news"][name]
                if (job := jobs.get(asked.key)) and self._learn(job, news) and not news.get("keep"):
                    done_with.append(name)
            self._plan_the_unplanned()
        return done_with

    def _plan_the_unplanned(self) -> None:
        """At once, so that no reader sees a job between its pilot and its plan."""
        if any(j.siting and j.state == State.WAITING and not j.plan for j in self._store.live()):
            replan = partial(self._queue.replanner.replan, self._queue.machine(), time.time())
            self._queue.attempt("plan", replan)

    def _replan_if_missed(self, parcels: Sequence[Parcel]) -> None:
        now = time.time()
        for job in (parcel.job for parcel in parcels):
            if job.plan and now - (job.planned_start or now) > job.leeway_s:
                return self._queue.replanner.replan(self._queue.machine(), now, job)

    def _with_transfer(self, job: Job, size_bytes: int) -> Siting:
        siting, home = siting_of(job), self._queue.home
        if not size_bytes:
            return siting
        grids = [offers.folder_on(home, job, option.site).grid() for option in siting.options]
        co2_g = siting.transfer.co2_g + offers.transfer_co2_g(size_bytes, grids)
        return replace(siting, transfer=Transfer(siting.transfer.size_bytes + size_bytes, co2_g))

    def _accept(self, job: Job | None, parcel: Parcel) -> bool:
        """Record a hand-over, unless the job has changed since it was packed."""
        if not job or (job.state, job.attempt) != (parcel.job.state, parcel.job.attempt):
            return False
        if parcel.failure:
            reason = f"It could not be sent to {self._site}. {parcel.failure}"
            self._end(job, Outcome.FAILED, reason)
            return False
        siting = self._with_transfer(job, parcel.sent_bytes)
        siting = moves.with_option(siting, self._site, send_bytes=0, send_co2_g=0.0)
        siting = replace(siting, handover=Handover(parcel.name, parcel.files_as_of))
        values: dict[str, Any] = {"siting": siting}
        if job.state == State.PILOTING:
            values["reason"] = f"The pilot waits for its turn on {self._site}."
        sent = f" ({units.size(parcel.sent_bytes)})" if parcel.sent_bytes else ""
        self._store.change(job, f"Sent to {self._site}{sent}.", **values)
        return True

    def _end(self, job: Job, outcome: Outcome, reason: str) -> None:
        siting = replace(siting_of(job), handover=None, moving_to=None, hindrance=None)
        ending = {"state": State.DONE, "outcome": outcome, "finished_at": time.time()}
        self._store.change(job, reason, reason=reason, siting=siting, **ending)

    def _learn(self, job: Job, news: Message) -> bool:
        """True once the site is done with the job."""
        stage = news["stage"]
        if stage == "unknown":
            self._note(job, hindrance=news.get("trouble") or "Its folder on the site is gone.")
        elif stage == "withdrawn":
            self._withdrawn(job)
        elif stage == "gone":
            self._gone(job, unstarted=news["unstarted"])
        elif stage == "waiting":
            self._waiting(job, news)
        else:
            job = self._started(job, news)
            if stage == "over":
                self._over(job, news)
            else:
                self._note(job, hindrance=news.get("trouble"))
        return stage in ("withdrawn", "gone", "over")

    def _waiting(self, job: Job, news: Message) -> None:
        siting, told, reason = siting_of(job), news["told"], news.get("slurm_reason")
        assert siting.handover
        if news.get("slurm_id") is None and "slurm_id" in news:  # sbatch has not answered
            return
        why = None
        if told is not None and siting.handover.told is None:
            as_job = f", as Slurm job {news['slurm_id']}" if news.get("slurm_id") else ""
            why = f"Handed over to {self._site}{as_job}."
        self._note(
            job,
            why,
            handover=replace(siting.handover, told=told),
            slurm_id=news.get("slurm_id"),
            hindrance=None if reason in _NO_REASON else f"In Slurm's queue: {reason}.",
        )

    def _withdrawn(self, job: Job) -> None:
        siting = siting_of(job)
        if job.cancel_requested:
            return self._end(job, Outcome.CANCELLED, "Cancelled.")
        target = siting.moving_to or self._site
        freed = job.with_values({"siting": replace(siting, handover=None)})
        why = f"Withdrawn from {self._site} before it started, to go to {target}."
        self._store.change(job, why, **moves.to_site(freed, target))

    def _gone(self, job: Job, unstarted: bool) -> None:
        what = f"Its folder on {self._site} is gone"
        if job.state == State.RUNNING:
            verdict = Outcome.LOST, f"{what}, so how it ended is unknown. {_NOT_AGAIN}"
            self._settle(job, RunResult("lost", time.time()), verdict, siting_of(job))
        elif unstarted:
            self._end(job, Outcome.FAILED, f"{what}, so it could not start.")
        else:
            self._end(job, Outcome.LOST, f"{what}, so whether it ran is unknown. {_NOT_AGAIN}")

    def _started(self, job: Job, news: Message) -> Job:
        run, siting = mirroring.mirror_of(self._queue, job), siting_of(job)
        first = run.first_sample()
        if job.run_name == run.path.name or not first:
            return job
        siting = replace(siting, moving_to=None, hindrance=None, slurm_id=news.get("slurm_id"))
        values: dict[str, Any] = {"run_name": run.path.name, "siting": siting}
        if job.state == State.PILOTING:
            reason = f"The pilot is running on {self._site}."
            return self._store.change(
                job, f"Pilot started on {self._site}.", reason=reason, **values
            )
        values["siting"] = replace(siting, queue_wait_s=news.get("waited_s"))
        values |= {"state": State.RUNNING, "started_at": first.time}
        if news["told"] is not None:  # a move that came too late leaves the start as it was
            values["planned_start"] = news["told"]
        late = " It could no longer be moved." * bool(siting_of(job).moving_to)
        return self._store.change(job, f"Started on {self._site}.{late}", **values)

    def _over(self, job: Job, news: Message) -> None:
        result, verdict = from_stored(RunResult, news["result"]), None
        result = replace(result, notes=result.notes + news.get("warnings", []))
        ending = news.get("slurm_ending")
        survived = ending == "OUT_OF_MEMORY" and result.exit_code == 0
        if ending and not survived and result.ending in ("exited", "lost", "not_started"):
            before = " before it started" if result.ending == "not_started" else ""
            outcome = Outcome.CANCELLED if ending == "CANCELLED" else Outcome.FAILED
            verdict = outcome, f"On {self._site} it {ending_in_words(ending)}{before}."
            result = replace(result, ending="cancelled")
        elif result.ending == "lost" and result.detail:
            verdict = Outcome.LOST, f"How it ended is unknown: {result.detail}. {_NOT_AGAIN}"
        siting = self._with_transfer(job, news.get("fetched_bytes", 0))
        self._settle(job, result, verdict, replace(siting, slurm_id=news.get("slurm_id")))

    def _settle(
        self, job: Job, result: RunResult, verdict: tuple[Outcome, str] | None, siting: Siting
    ) -> None:
        run = mirroring.mirror_of(self._queue, job)
        atomic.make_private_dir(run.path)
        run.write_result(result)
        siting = replace(siting, handover=None, moving_to=None, hindrance=None)
        if job.state == State.PILOTING:
            siting = replace(siting, slurm_id=None)
        else:
            kwh_per_joule = job.request.pue / units.JOULES_PER_KWH
            by_node = run.meter_state().node_energy_j
            siting = replace(
                siting, node_energy_kwh={n: j * kwh_per_joule for n, j in by_node.items()}
            )
        job = self._store.change(job, None, siting=siting, run_name=run.path.name)
        self._queue.settle(job, self._queue.machine(), verdict)
