"""A site: it takes each run ahead of its time, and starts it as a plain process."""

import base64
import hashlib
import math
import os
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ecosched.errors import EcoschedError, InputError
from ecosched.scheduler.backends import packing, transfer
from ecosched.scheduler.backends.backend import Backend, run_spec
from ecosched.scheduler.backends.copies import Copies, Copy
from ecosched.scheduler.backends.protocol import News, Order, Parcel, moved_into
from ecosched.scheduler.backends.sites import Site, Sites
from ecosched.scheduler.backends.transfer import Arrival
from ecosched.scheduler.jobs.folder import JobFolder
from ecosched.scheduler.jobs.job import Job, State
from ecosched.scheduler.jobs.records import Captured
from ecosched.scheduler.jobs.spec import JobSpec
from ecosched.scheduler.planning.model import Capacity
from ecosched.system import atomic, locks, workers
from ecosched.system.home import Home
from ecosched.tracker.launch import Launch, Surroundings, names_a_script
from ecosched.tracker.records import Predecessor, RunResult
from ecosched.tracker.run.folder import parts_of
from ecosched.tracker.workspace import working_copy

_NO_COPY_LIMIT_BYTES = 1e18


class Fetched(NamedTuple):
    size_bytes: int = 0
    warnings: tuple[str, ...] = ()
    left_behind: bool = False  # so the site must keep the run's folder


class Shipment(NamedTuple):
    """Empty where the site sees the files themselves."""

    names: Sequence[str] = ()  # to add to the copy that the jobs work in
    spares: Sequence[str] = ()  # what else the site's lasting copy is to keep
    size_bytes: int = 0
    copy: Copy | None = None
    joins: bool = False
    takes_over: Sequence[str] = ()


class RemoteBackend(Backend):
    def __init__(self, home: Home, name: str) -> None:
        self.name, self.sites, self._home = name, Sites(home), home
        self.courier_lock = home.sites / name / "courier.lock"
        self.interest = home.sites / name / "interest"  # touched while someone wants fresh news
        self.copies = Copies(home.sites / name)
        self._fetched_now: dict[str, set[str]] = {}  # by folder; a back end lasts for one visit

    @cached_property
    def site(self) -> Site:
        return self.sites.get(self.name)

    def capacity(self) -> Capacity:
        capacity = Capacity(has_own_queue=True, unreachable=self.sites.is_down(self.name))
        capacity = capacity._replace(usual_wait_s=self.sites.usual_wait_s(self.name))
        with suppress(InputError):  # a slip in the file must not stall the queue
            gpus = math.inf if self.site.gpus is None else self.site.gpus
            capacity = capacity._replace(cpus=self.site.cpus or math.inf, gpus=gpus)
        return capacity

    def check(self, spec: JobSpec, captured: Captured) -> None:
        site, first = self.site, next(iter(spec.command), "")
        if os.path.basename(first) == "sbatch":
            raise InputError("ecosched calls sbatch itself.", "Leave it out, and name the script.")
        if spec.stdin:
            remedy = "Save it in the project, and submit: sh -c 'COMMAND < FILE'"
            raise InputError("Input kept with --stdin is not sent to sites.", remedy)
        # The site resolves the command, so little can be checked.
        around = Surroundings(captured.directory, {})
        if names_a_script(first) and not (
            os.path.isabs(first) or os.path.isfile(around.path(first))
        ):
            raise around.not_found(first)
        self._check_launcher(spec, captured)
        if spec.pausable:
            self.check_pause(spec)
        if spec.gpus and site.gpus is not None and spec.gpus > site.gpus:
            raise InputError(
                f"--gpus {spec.gpus} is more than the {site.gpus} of {site.name}.", "Ask for fewer."
            )
        script = next(filter(names_a_script, spec.command[:2]), "")
        if not site.shared and os.path.normpath(script).startswith("../"):
            raise InputError(
                f"{script} is outside the working directory, so it would not reach {site.name}.",
                "Submit from a folder that holds it.",
            )

    def _check_launcher(self, spec: JobSpec, captured: Captured) -> None:
        if captured.directives or (spec.nodes or 1) > 1 or spec.slurm_options:
            raise InputError(
                f"A batch script, --nodes and --slurm-option need Slurm, which {self.name} lacks.",
                "Name only sites that were added with --slurm.",
            )

    def check_pause(self, spec: JobSpec) -> None:
        if advice := self.sites.upgrade_advice(self.name):
            raise InputError(advice)

    def stay_in_touch(self, eager: bool) -> None:
        with suppress(OSError):
            self.sites.folder(self.name)
            if eager:
                self.interest.touch(0o600)
            if (lock := locks.try_lock(self.courier_lock)) is not None:
                arguments = [*self._home.arguments, self.name]
                workers.spawn("scheduler.courier", arguments, log=self._home.daemon_log, lock=lock)

    def directory_of(self, job: Job) -> str:
        """Where its files are taken from, and its results are put."""
        if not job.spec.snapshot:
            return job.captured.directory
        frozen = str(JobFolder(self._home, job).snapshot)
        root = copy.root if (copy := working_copy.WorkingCopy.of(frozen)) else frozen
        return root + os.path.realpath(job.captured.directory)

    def lay_out(self, job: Job, chain: Sequence[Predecessor]) -> None:
        """Make the `directory_of` a job with a snapshot. It lasts until `bring_back`."""
        folder = JobFolder(self._home, job)
        try:
            if copy := working_copy.WorkingCopy.of(str(folder.snapshot)):
                copy.enter(folder.next_run().path, chain)
        except (OSError, EcoschedError) as error:
            raise InputError(f"Its snapshot could not be laid out: {error}.") from None

    def bring_back(self, job: Job) -> tuple[str, ...]:
        """Returns warnings."""
        folder = JobFolder(self._home, job)
        frozen, run = str(folder.snapshot), folder.run(job.active_run)
        for part in parts_of(run)[:-1]:  # a requeued one has kept the snapshot laid out until now
            if not part.result():
                part.write_result(RunResult("cancelled", time.time()))
        return tuple(working_copy.bring_back(frozen, run.path)) if job.spec.snapshot else ()

    def project_of(self, job: Job) -> str:
        """The site's lasting copy of the job's folder, which spares later transfers."""
        whose = (os.uname().nodename, str(self._home.state), self.name, job.captured.directory)
        return hashlib.sha256(ascii(whose).encode()).hexdigest()[:16]

    @cached_property
    def is_current(self) -> bool:
        """An older agent gives each run a copy of its own, and a bare environment."""
        return not self.sites.upgrade_advice(self.name)

    def can_follow(self, job: Job, earlier: Sequence[Job]) -> bool:
        """Whether the site can be left to start a job once those that it holds have succeeded."""
        return False

    def _written_by(self, jobs: Sequence[Job], directory: str) -> set[str]:
        """In all their parts and attempts so far, such as a checkpoint."""
        names, state = set[str](), str(self._home.state)
        elsewhere = {name for name, site in self.sites.all().items() if not site.shared}
        for other in jobs:
            for path in JobFolder(self._home, other).path.glob("run-*/written.json"):
                found = (Path(other.captured.directory, n) for n in atomic.read_json(path) or ())
                names.update(
                    str(p.relative_to(directory)) for p in found if p.is_relative_to(directory)
                )
            ran_here = other.site not in elsewhere
            for usage in filter(None, (other.actual, *other.earlier_runs)) if ran_here else ():
                end = usage.started_at + usage.duration_s + usage.paused_s
                end = max(end, other.finished_at or 0)
                names.update(packing.changed_between(directory, usage.started_at, end, state))
        return names

    def _command_key(self, job: Job) -> str:
        return hashlib.sha256(ascii((self.project_of(job), job.spec.command)).encode()).hexdigest()

    def _files_of(self, jobs: Sequence[Job], earlier: Sequence[Job]) -> dict[str, list[str]]:
        """By the folder that they are taken from."""
        directory, state = jobs[0].captured.directory, str(self._home.state)
        source = self.directory_of(jobs[0])
        if jobs[0].spec.snapshot:
            names, live = packing.frozen_files(source, directory, state)
        else:
            names, live = [], packing.files_to_send(directory, state)
        usual, more = {*names, *live}, self._written_by([*jobs, *earlier], directory)
        for job in {(job.spec.command, job.spec.include): job for job in jobs}.values():
            more.update(
                packing.extras(directory, job.spec, job.captured.script, usual, state).names
            )
            more.update(self.copies.results(self._command_key(job), directory))  # submitted before
        ignored = transfer.signatures(directory, sorted(more - usual))
        return {source: names} | {directory: [*live, *ignored]}

    def send(
        self, jobs: Sequence[Job], root: str, in_use: Collection[str], earlier: Sequence[Job]
    ) -> Shipment:
        """For jobs of one `directory_of`, which are all pilots or none.

        `in_use` are the copies of the runs that it has, and `earlier` the jobs before these.
        """
        source, project, as_of = self.directory_of(jobs[0]), self.project_of(jobs[0]), time.time()
        by_folder = self._files_of(jobs, earlier)
        files = {n: s for f in by_folder for n, s in transfer.signatures(f, by_folder[f]).items()}
        copies = self.copies.keep_only(in_use)
        shares = self.is_current and jobs[0].state != State.PILOTING
        joined = next((c for c in copies if shares and c.is_in_step(source, files)), None)
        copy = joined or Copy(os.urandom(8).hex(), source, as_of)
        target = f"{root}/projects/{project}"
        new = {name: signature for name, signature in files.items() if name not in copy.placed}
        size_bytes = sum(
            transfer.send(self.site, folder, [name for name in names if name in new], target)
            for folder, names in by_folder.items()
        )
        before = {other.siting.handover.workspace for other in earlier if other.siting.handover}
        sources = [each for each in copies if each.name in before and each is not copy]
        copy.sources = sorted({*copy.sources, *(n for s in sources for n in (s.name, *s.sources))})
        copy.sent |= new
        spares = [*files, *self.copies.results(project, jobs[0].captured.directory)]
        takes_over = [each.name for each in sources]
        return Shipment(list(new), spares, size_bytes, copy, bool(joined), takes_over)

    def parcel(self, job: Job, shipment: Shipment) -> Parcel:
        spec, order = run_spec(job, JobFolder(self._home, job), None), self._order(job)
        if spec.pilot and not self.site.shared:
            spec = replace(spec, pilot=replace(spec.pilot, copy_limit_bytes=_NO_COPY_LIMIT_BYTES))
        if copy := shipment.copy:
            order = replace(order, workspace=copy.name, joins=shipment.joins)
        return Parcel(replace(order, takes_over=list(shipment.takes_over)), spec)

    def _launch(self, job: Job) -> Launch:
        if not (launch := Launch.load(JobFolder(self._home, job).launch_file)):
            raise InputError("Its saved environment is gone.")
        return launch

    def _order(self, job: Job) -> Order:
        site, spec, piloting = self.site, job.spec, job.state == State.PILOTING
        environment, directory = self._launch(job).environment, self.directory_of(job)
        names = spec.exported if site.ssh else ("PATH", *spec.exported)
        return Order(
            [moved_into(word, job.captured.directory, directory) for word in spec.command],
            directory,
            None if site.shared else self.project_of(job),
            {name: environment[name] for name in names if name in environment},
            site.setup,
            spec.cpus if piloting else job.cpus,
            spec.gpus if piloting else job.gpus_to_see,
            spec.gpus is not None,
            site.cpus,
            site.gpus,
            login=bool(site.ssh),
        )

    def mirror(self, job: Job, news: News) -> None:
        """Bring the run's folder here up to date, so that it reads as a local run's."""
        run = JobFolder(self._home, job).run(job.active_run)
        atomic.make_private_dir(run.path)
        for path in run.notes:
            if note := news.notes.get(path.name):
                atomic.write_json(path, note, durable=False)
        for path in run.logs:
            if added := news.logs.get(path.name):
                with open(path, "ab", opener=atomic.private_opener) as file:
                    file.write(base64.b64decode(added))
        if news.frozen:
            run.paused_file.touch(0o600)
        elif news.stage != "unknown":
            run.paused_file.unlink(missing_ok=True)

    def _fetch_written(self, job: Job, news: News, root: str, is_alone: bool) -> Fetched:
        folder, handover = JobFolder(self._home, job), job.siting.handover
        assert handover
        work, part = news.work or f"{root}/work/{handover.name}", handover.run_name[4:]
        copy = self.copies.get(handover.workspace)
        copy = copy or Copy(handover.name, self.directory_of(job), handover.files_as_of)
        done = self._fetched_now.setdefault(work, set())
        had = {name: copy.fetched.get(name) for name in news.written if name not in done}
        staging = atomic.make_private_dir(folder.path / f"results{part}")
        arrival = Arrival(0, {}, [])
        try:
            arrival = transfer.fetch(self.site, work, had, staging) if had else arrival
        except transfer.Incomplete as error:
            arrival = arrival._replace(failures=[error.cause])
        succeeded = news.result and news.result.succeeded and not news.slurm_ending
        backups = folder.path / f"replaced{part}"
        warnings = [] if done else self.copies.remove_vanished(copy, set(news.written), backups)
        warnings += self.copies.place(copy, staging, backups, bool(succeeded and is_alone))
        if backups.exists() and not succeeded:
            warnings.append(f"The files that it replaced are in {backups} until `clean`.")
        if arrival.failures:
            cause = arrival.failures[0]
            warnings.append(f"Not all results came back ({cause}). See {work} on {self.name}.")
        else:
            done.update(had)
        if news.followers:
            warnings.append(
                f"Jobs that a script gave to sbatch ({', '.join(news.followers)}) work in {work} "
                f"on {self.name}. That folder stays, and what they write stays there."
            )
        copy.fetched |= arrival.settled
        self.copies.put(copy)
        atomic.write_json(folder.run(handover.run_name).written_file, news.written)
        for key in (self.project_of(job), self._command_key(job)):
            self.copies.note_results(key, news.written)
        return Fetched(
            arrival.size_bytes, tuple(warnings), bool(arrival.failures or news.followers)
        )

    def fetch(self, job: Job, news: News, root: str, is_alone: bool) -> Fetched:
        """Put an ended run's results where a run here would have left them."""
        has_files = news.written or news.work
        fetched = self._fetch_written(job, news, root, is_alone) if has_files else Fetched()
        return fetched._replace(warnings=(*fetched.warnings, *self.bring_back(job)))

    def confirmation(self, news: News) -> str | None:
        """The event for a run that the site is sure to start, once it is."""
        return f"Handed over to {self.name}."

    def hindrance(self, news: News) -> str | None:
        return news.trouble

    def result(self, job: Job, news: News) -> RunResult:
        assert news.result
        return news.result
