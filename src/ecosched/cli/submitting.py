"""The steps of `submit`, `estimate` and `run`."""

import os
import signal
import sys
import time

import click

from ecosched import config
from ecosched.cli import arguments, comparing, grid_options, handover, piloting, session
from ecosched.cli.arguments import JobOptions
from ecosched.cli.options import print_json
from ecosched.data.grid import Grid
from ecosched.data.services.access import forbids_network
from ecosched.errors import EcoschedError, InputError
from ecosched.formats import units
from ecosched.reports.figures.view import JobView
from ecosched.reports.render import documents, text
from ecosched.reports.render.terminal import paragraph, remarks
from ecosched.scheduler.admission import estimates, schedules, submission
from ecosched.scheduler.daemon import service
from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.jobs.job import Job, Kind, Outcome, State
from ecosched.scheduler.jobs.records import LOCAL, Request
from ecosched.tracker.progress.counters import compile_pattern
from ecosched.tracker.records import ProgressSpec


def _awaits_a_job(job: Job) -> bool:
    return job.reason != submission.PILOT_NEEDS_A_SLOT


class Submission:
    def __init__(self, options: JobOptions, kind: Kind) -> None:
        self._options = options
        self._queue: Queue = session.open_queue()
        self._config = settings = config.load(self._queue.home.config)
        self._variables = arguments.variables(options.env)
        siting, self._site_grids = None, dict[str, Grid]()
        if options.site or options.nodes or options.slurm_options:
            from ecosched.cli import placing

            siting, self._site_grids = placing.offer(options, settings, self._queue.home)
        first = min(siting.options, key=lambda option: option.unreachable) if siting else None
        if first:
            self._grids = [self._site_grids[first.site]]
        elif kind == Kind.ESTIMATE:
            self._grids = options.grid.pick_all(settings)
        else:
            self._grids = [options.grid.pick(settings)]
        self._grid, site = self._grids[0], first.site if first else LOCAL
        self._site_grids[site] = self._grid
        now, recurs = time.time(), None
        if options.cron is not None:
            recurs = schedules.recurrence(options.cron, options.deadline, now)
        request = Request(
            command=list(options.command),
            directory=os.getcwd(),
            pue=first.pue if first else grid_options.pue(options.pue, self._grid, settings),
            min_saving_pct=arguments.setting(options.min_saving, "min_saving", settings),
            deadline=None if recurs else arguments.when(options.deadline, "--deadline", now),
            not_before=arguments.when(options.not_before, "--not-before", now),
            now=options.now,
            duration_s=arguments.span_s(options.duration, "--duration"),
            power_w=arguments.watts(options.power),
            cpus=options.cpus,
            gpus=options.gpus,
            progress=ProgressSpec(
                options.epochs, options.steps, options.progress, hook=not options.no_hook
            ),
            max_co2_g=arguments.grams(options.max_co2),
            max_energy_kwh=arguments.kwh(options.max_energy),
            snapshot=options.snapshot,
            memory_gb=arguments.gigabytes(options.memory),
            after=sorted(set(options.after)),
            pausable=options.pausable or options.checkpoint_signal is not None,
            checkpoint=arguments.checkpoint(options),
            recurrence=recurs,
            project=options.project or os.environ.get("ECOSCHED_PROJECT") or None,
            offline=options.grid.offline or forbids_network(os.environ),
        )
        if options.progress is not None:
            compile_pattern(options.progress)
        limit_s = arguments.span_s(options.pilot_time or settings.pilot_time, "--pilot-time")
        self._wishes = submission.PilotWishes(limit_s, always=options.pilot)
        self._job = submission.draft(
            self._queue, kind, options.name, request, self._grid, now, siting, site
        )
        if options.command and not (siting or options.env):
            submission.recall(self._queue, self._job, self._wishes)

    def _prepare(self) -> None:
        submission.prepare(
            self._queue, self._job, self._grid, self._wishes, self._config, self._variables
        )
        if self._job.siting:
            from ecosched.scheduler.admission import offers

            offers.keep_rows(self._queue.home, self._job, self._site_grids)
            if size_bytes := max(option.send_bytes for option in self._job.siting.options):
                click.echo(f"The files to send come to {units.size(size_bytes)}.", err=True)
        if self._job.request.pilot:
            piloting.announce(self._job.request.pilot, self._job.site)

    def _enqueue(self, attend: bool) -> Job:
        """Store the job, and see its pilot through if asked to and a slot is free."""
        queue = self._queue
        self._prepare()
        job = submission.enqueue(queue, self._job)
        assert job.id is not None
        pilots = job.state == State.PILOTING
        try:
            session.advance(queue)
            job = queue.store.get(job.id)
            begins = job.run_name or (job.site != LOCAL and not job.request.after)
            if not (pilots and attend) or not (begins or self._options.wait):
                return job
            if not begins:
                click.echo(job.reason, err=True)
            job = piloting.attend(queue, job)
        except KeyboardInterrupt:
            if not pilots:
                raise
            piloting.withdraw(queue, job)
            raise EcoschedError("The pilot was interrupted.", "Nothing was queued.") from None
        if job.state == State.PILOTING:  # its site is unreachable
            return job
        if job.estimate is None:
            session.print_warnings(job.warnings)
            error = piloting.failure(queue, job)
            piloting.withdraw(queue, job)
            raise error
        if job.outcome == Outcome.OVER_BUDGET and not job.actual:
            piloting.withdraw(queue, job)
            submission.check_budgets(job)
        return job

    def _show_plan(self, job: Job) -> None:
        if len(self._grids) > 1:
            return comparing.show(self._queue, job, self._grids, self._options, self._config)
        view = JobView(job, None, job.all_warnings)
        if not self._options.as_json:
            click.echo(text.plan(view, self._site_grids[job.site], time.time()))
        elif not self._options.wait:
            print_json(documents.job_document(view))
        for line in remarks(view.warnings, view.notes if self._options.as_json else []):
            click.echo(line, err=True)

    def estimate(self) -> None:
        if work := arguments.flops(self._options):
            self._job.estimate = estimates.from_flops(self._job.request, *work)
        if self._job.estimate:
            job = submission.estimate_only(self._queue, self._job, self._grid, self._site_grids)
            submission.check_budgets(job)
            return self._show_plan(job)
        if not self._options.command:
            raise InputError(
                "There is nothing to estimate.",
                "Name a script, or give --duration and --power, or --flops, --tflops and --power.",
            )
        job = self._enqueue(attend=True)
        piloting.withdraw(self._queue, job)
        if job.estimate is None and job.siting and job.siting.unreachable:
            raise EcoschedError(
                f"{job.site} is unreachable: {job.siting.unreachable}",
                "`ecosched site check` says how to mend it.",
            )
        if job.estimate is None:
            raise EcoschedError(
                job.reason if _awaits_a_job(job) else "No slot is free for a pilot.",
                "Try again later, give --duration, or use `submit`, which queues the pilot.",
            )
        self._show_plan(job)

    def submit(self) -> int:
        options = self._options
        job = self._enqueue(attend=not options.detach)
        if job.estimate is None:
            waits = "is queued; no slot is free, so its pilot waits"
            if job.siting and job.siting.unreachable:
                waits = f"is queued; its pilot waits for {job.site}, which is unreachable"
            elif job.run_name or (job.site != LOCAL and not job.request.after):
                waits = "is piloting"
            elif _awaits_a_job(job):
                waits = f"is queued. {job.reason.rstrip('.')}"
            message = f"Job {job.id} {waits}. `ecosched show {job.id}` will have its plan."
            session.print_job(self._queue, job, options.as_json, paragraph(message))
            if options.as_json:
                click.echo(message, err=True)
            session.print_warnings(job.warnings)
            return 0
        self._show_plan(job)
        if job.site != LOCAL and not (options.wait or options.detach):
            job = handover.attend(self._queue, job)
            click.echo(handover.standing(job), err=True)
            if job.outcome not in (None, Outcome.SUCCEEDED) and not job.actual:
                return 1
        if not options.wait:
            waits_here = job.state == State.WAITING and job.site == LOCAL
            if waits_here and (notice := service.reboot_notice(self._queue.home)):
                click.echo(paragraph(notice, "Note: ", 2), err=True)
            if not options.as_json and job.kind == Kind.SCHEDULE:
                click.echo(f"Scheduled. `ecosched schedules remove {job.id}` ends it.")
            elif not options.as_json:
                click.echo(
                    f"Queued. Next: `ecosched logs {job.id} -f`, `ecosched report {job.id}`."
                )
            return 0
        try:
            job = session.follow(self._queue, job, self._tails(job))
        except KeyboardInterrupt:
            raise EcoschedError(
                f"Stopped waiting; job {job.id} stays in the queue.",
                f"`ecosched cancel {job.id}` ends it.",
            ) from None
        session.print_job(
            self._queue, job, options.as_json, "\n" + text.report(JobView.of(self._queue, job))
        )
        return 0 if job.outcome == Outcome.SUCCEEDED else 1

    def _tails(self, job: Job) -> list[session.Tail]:
        stdout = sys.stderr if self._options.as_json else sys.stdout
        return session.output_tails(self._queue, job, stdout.buffer, sys.stderr.buffer)

    def run(self) -> int:
        self._prepare()
        run = self._queue.folder(self._job).run("run-1")
        received: list[int] = []

        def forward(number: int, _: object) -> None:
            # The job has its own session, so the terminal's Ctrl-C does not reach it by itself.
            received.append(number)
            run.request_stop(number if len(received) == 1 else signal.SIGKILL)

        job = submission.run_now(self._queue, self._job)
        signal.signal(signal.SIGINT, forward)
        signal.signal(signal.SIGTERM, forward)
        session.print_warnings(job.warnings)
        try:
            job = session.follow(self._queue, job, self._tails(job))
        except BrokenPipeError:  # `| head` ends the job, as it would without us
            run.request_stop(signal.SIGTERM)
            raise
        view = JobView.of(self._queue, job)
        if self._options.as_json:
            print_json(documents.job_document(view))
        else:  # stdout is the job's alone, so that it can be piped
            click.echo("\n" + text.report(view), err=True)
        if job.outcome == Outcome.OVER_BUDGET:  # even if it then exited cleanly
            return job.exit_code or 1
        return 1 if job.exit_code is None else job.exit_code
