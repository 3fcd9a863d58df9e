"""`ecosched.Client`: what the commands do, for scripts and notebooks."""

import os
import threading
from typing import TYPE_CHECKING, Literal

from ecosched.api.handles import Job
from ecosched.api.session import Listener, Session
from ecosched.errors import InputError
from ecosched.formats.options import built, declared
from ecosched.reports.figures.selection import Selection
from ecosched.scheduler.jobs.spec import JobSpec
from ecosched.system.home import Home

if TYPE_CHECKING:
    from ecosched.api.reporting import Report
    from ecosched.api.submitting import Command, Folder, Submission, Variables


class Client:
    """The same queue and settings as the command, or those in the folder `home`.

    Keywords are the options' names with underscores, and take their text or a Python value.
    It prints nothing: `progress` hears what the command would say along the way. Any thread may
    use it and its jobs.
    """

    def __init__(self, home: "Folder | None" = None, progress: Listener | None = None) -> None:
        self._home, self._tell = Home.find(home), progress or (lambda event: None)
        self._local = threading.local()

    def session(self) -> Session:
        """This thread's. A database connection must cross neither threads nor a fork."""
        sessions: dict[int, Session] = vars(self._local).setdefault("by_process", {})
        if os.getpid() not in sessions:
            sessions[os.getpid()] = Session(self._home, self._tell)
        return sessions[os.getpid()]

    def _submission(
        self,
        verb: str,
        command: "Command",
        cwd: "Folder | None",
        env: "Variables | None",
        options: dict[str, object],
    ) -> "Submission":
        from ecosched.api.submitting import Submission

        return Submission(self.session(), verb, command, cwd, env or (), options)

    def submit(
        self,
        command: "Command",
        *,
        cwd: "Folder | None" = None,
        env: "Variables | None" = None,
        detach: bool = False,
        wait: bool | Literal["plan"] = False,
        **options: object,
    ) -> Job:
        """Pilot a job and queue it for the cleanest window. `env` adds to this process's.

        It returns after the pilot, unless that has to wait its turn or `detach` is set.
        `wait="plan"` waits for the pilot in any case, and `wait=True` for the job's end.
        """
        if wait and (detach or options.get("cron") is not None):
            other = "--detach" if detach else "--cron"
            raise InputError(f"--wait and {other} contradict each other.", "Give only one.")
        submission = self._submission("submit", command, cwd, env, options)
        record = submission.submit(attend=not detach, patient=bool(wait))
        job = Job(self.session, record, submission.draft.grids[record.site])
        return job.wait() if wait is True else job

    def estimate(
        self,
        command: "Command" = (),
        *,
        cwd: "Folder | None" = None,
        env: "Variables | None" = None,
        **options: object,
    ) -> Job:
        """Pilot and plan a job, or one of `duration` and `power`, but queue nothing."""
        if len(declared(JobSpec)["region"].value_of(options.get("region") or ())) > 1:
            raise InputError("estimate() takes one region.", "estimates() compares several.")
        return self.estimates(command, cwd=cwd, env=env, **options)[0]

    def estimates(
        self,
        command: "Command" = (),
        *,
        cwd: "Folder | None" = None,
        env: "Variables | None" = None,
        **options: object,
    ) -> list[Job]:
        """The same with one pilot, for each in a list of `region`s."""
        planned = self._submission("estimate", command, cwd, env, options).estimates()
        return [Job(self.session, record, grid) for record, grid in planned]

    def run(
        self,
        command: "Command",
        *,
        cwd: "Folder | None" = None,
        env: "Variables | None" = None,
        **options: object,
    ) -> Job:
        """Start a job at once, with this process's standard input, and return it running."""
        return Job(self.session, self._submission("run", command, cwd, env, options).run())

    def job(self, job_id: int | str) -> Job:
        [number] = declared(JobSpec)["after"]._replace(flag="job").value_of(job_id)
        return Job(self.session, self.session().store.get(number))

    def jobs(self, *, finished: bool = True, **filters: object) -> list[Job]:
        """By id. The filters are those of `ecosched report`: project, name, site, since, until."""
        selection, session = built(Selection, filters), self.session()
        session.revive()
        records = session.store.jobs(finished)
        return [Job(self.session, j) for j in records if not filters or selection.holds(j)]

    def report(self, *jobs: Job | int, **options: object) -> "Report":
        """On these jobs, or all that pass the filters. Takes the options of `ecosched report`."""
        from ecosched.api.reporting import Report

        (session := self.session()).revive()
        ids = dict.fromkeys(job.id or 0 if isinstance(job, Job) else job for job in jobs)
        return Report(session, [self.job(job_id).record for job_id in ids], options)
