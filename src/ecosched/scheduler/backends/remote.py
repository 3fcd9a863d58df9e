"""A site: it takes each run ahead of its time, and starts it as a plain process."""

import base64
import hashlib
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ecosched.errors import EcoschedError, InputError
from ecosched.scheduler.backends import transfer
from ecosched.scheduler.backends.backend import Backend, run_spec
from ecosched.scheduler.backends.protocol import News, Order, Parcel, moved_into
from ecosched.scheduler.backends.sites import Site, Sites
from ecosched.scheduler.jobs.folder import JobFolder
from ecosched.scheduler.jobs.job import Job, State
from ecosched.scheduler.jobs.records import Captured
from ecosched.scheduler.jobs.spec import JobSpec
from ecosched.scheduler.planning.model import Capacity
from ecosched.system import atomic, locks, workers
from ecosched.system.home import Home
from ecosched.tracker.launch import Launch, Surroundings, names_a_script
from ecosched.tracker.records import Predecessor, RunResult
from ecosched.tracker.workspace import working_copy

_NO_COPY_LIMIT_BYTES = 1e18


class Fetched(NamedTuple):
    size_bytes: int = 0
    warnings: tuple[str, ...] = ()
    left_behind: bool = False  # so the site must keep the run's folder


class RemoteBackend(Backend):
    def __init__(self, home: Home, name: str) -> None:
        self.name, self.sites, self._home = name, Sites(home), home
        self.courier_lock = home.sites / name / "courier.lock"
        self.interest = home.sites / name / "interest"  # touched while someone wants fresh news

    @cached_property
    def site(self) -> Site:
        return self.sites.get(self.name)

    def capacity(self) -> Capacity:
        capacity = Capacity(has_own_queue=True, unreachable=self.sites.is_down(self.name))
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
        frozen, run = str(folder.snapshot), folder.run(job.active_run).path
        return tuple(working_copy.bring_back(frozen, run)) if job.spec.snapshot else ()

    def project_of(self, job: Job) -> str:
        """The site's lasting copy of the job's folder, which spares later transfers."""
        whose = (os.uname().nodename, str(self._home.state), self.name, job.captured.directory)
        return hashlib.sha256(ascii(whose).encode()).hexdigest()[:16]

    def send(self, jobs: Sequence[Job], root: str) -> tuple[list[str], int]:
        """For jobs of one `directory_of`. Returns their files, and the bytes that travelled."""
        job, state = jobs[0], str(self._home.state)
        source, target = self.directory_of(job), f"{root}/projects/{self.project_of(job)}"
        if job.spec.snapshot:
            names, live = transfer.frozen_files(source, job.captured.directory, state)
        else:
            names, live = transfer.files_to_send(source, state), []
        # What an earlier part or attempt wrote goes too, ignored by git or not: its checkpoint.
        lists = (p for j in jobs for p in JobFolder(self._home, j).path.glob("run-*/written.json"))
        written = {name for path in lists for name in atomic.read_json(path) or ()}
        names = sorted({*names, *(n for n in written if os.path.lexists(Path(source, n)))})
        sent_bytes = transfer.send(self.site, job.captured.directory, live, target)
        return names + live, sent_bytes + transfer.send(self.site, source, names, target)

    def parcel(self, job: Job) -> Parcel:
        spec = run_spec(job, JobFolder(self._home, job), None)
        if spec.pilot and not self.site.shared:
            spec = replace(spec, pilot=replace(spec.pilot, copy_limit_bytes=_NO_COPY_LIMIT_BYTES))
        return Parcel(self._order(job), spec)

    def _order(self, job: Job) -> Order:
        site, spec, piloting = self.site, job.spec, job.state == State.PILOTING
        if not (launch := Launch.load(JobFolder(self._home, job).launch_file)):
            raise InputError("Its saved environment is gone.")
        names = spec.exported if site.ssh else ("PATH", *spec.exported)
        directory = self.directory_of(job)
        return Order(
            [moved_into(word, job.captured.directory, directory) for word in spec.command],
            directory,
            None if site.shared else self.project_of(job),
            {name: launch.environment[name] for name in names if name in launch.environment},
            site.setup,
            spec.cpus if piloting else job.cpus,
            spec.gpus if piloting else job.gpus_to_see,
            spec.gpus is not None,
            site.cpus,
            site.gpus,
        )

    def mirror(self, job: Job, news: News) -> None:
        """Bring the run's folder here up to date, so that it reads as a local run's."""
        run = JobFolder(self._home, job).run(job.active_run)
        atomic.make_private_dir(run.path)
        for path in (run.meters_file, run.progress_file):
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

    def fetch(self, job: Job, news: News, root: str) -> Fetched:
        """Put an ended run's results where a run here would have left them."""
        folder, handover, fetched = JobFolder(self._home, job), job.siting.handover, Fetched()
        if handover and news.written:
            staging = atomic.make_private_dir(folder.path / f"results{handover.run_name[4:]}")
            work, size_bytes = f"{root}/work/{handover.name}", 0
            try:
                size_bytes = transfer.fetch(self.site, work, news.written, staging)
                whole = all(os.path.lexists(staging / name) for name in news.written)
                cause = None if whole else "links that lead out of the folder stay behind"
            except transfer.Incomplete as error:
                cause = error.cause
            missing = [f"Not all results came back ({cause}). See {work} on {self.name}."]
            kept = transfer.place(staging, self.directory_of(job), handover.files_as_of)
            atomic.write_json(folder.run(handover.run_name).written_file, news.written)
            fetched = Fetched(size_bytes, (*(missing if cause else ()), *kept), bool(cause))
        return fetched._replace(warnings=(*fetched.warnings, *self.bring_back(job)))

    def confirmation(self, news: News) -> str | None:
        """The event for a run that the site is sure to start, once it is."""
        return f"Handed over to {self.name}."

    def hindrance(self, news: News) -> str | None:
        return news.trouble

    def result(self, news: News) -> RunResult:
        assert news.result
        return news.result
