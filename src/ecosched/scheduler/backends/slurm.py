"""A site that launches through Slurm. `far/slurm.py` is its other end."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace

from ecosched.errors import InputError
from ecosched.scheduler.backends.far import directives
from ecosched.scheduler.backends.far.slurm import ENDINGS
from ecosched.scheduler.backends.protocol import News, Order
from ecosched.scheduler.backends.remote import RemoteBackend
from ecosched.scheduler.jobs.job import Job, State
from ecosched.scheduler.jobs.records import Captured
from ecosched.scheduler.jobs.spec import JobSpec
from ecosched.tracker.progress.pilot import LIMIT_S
from ecosched.tracker.records import RunResult

_PILOT_SPARE_MINUTES = 10
_GPU_OPTIONS = ("--gres", "--gpus", "-G")
_NO_REASON = (None, "None", "BeginTime")
_REFUSED = (
    ("--array", "-a", "Submit each task as a job."),
    ("--begin", "-b", "Give --not-before instead."),
    ("--clusters", "-M", "Add each cluster as a site."),
    ("--wait", "-W", "Give `submit --wait` instead."),
    ("--wrap", None, "Give the command itself."),
    ("hetjob", None, "Submit each part as a job."),
)


def check_slurm_options(options: Sequence[str]) -> None:
    for long, short, remedy in _REFUSED:
        if directives.value(options, long, short) is not None:
            raise InputError(f"Slurm's {long} cannot be used through ecosched.", remedy)


class SlurmBackend(RemoteBackend):
    def _check_launcher(self, spec: JobSpec, captured: Captured) -> None:
        check_slurm_options(spec.slurm_options)
        check_slurm_options(directives.words(captured.directives))

    def check_pause(self, spec: JobSpec) -> None:
        if not spec.checkpoint_signal:
            raise InputError(
                f"A job cannot be frozen on {self.name}: Slurm would keep its nodes, and its time "
                "limit would run on.",
                "One that is submitted with --checkpoint-signal can pause, and gives them back.",
            )
        super().check_pause(spec)

    def _order(self, job: Job) -> Order:
        site, spec, lines = self.site, job.spec, job.captured.directives
        program = os.path.basename(spec.command[0])
        uses_srun = bool(lines) or not (program.startswith("python") or program.endswith(".py"))
        defaults = {
            "--job-name": job.name,
            "--partition": site.partition,
            "--account": site.account,
        }
        if spec.nodes and not lines:
            defaults["--ntasks-per-node"] = "1"
        if not uses_srun:  # what it used in its pilot, which may have been elsewhere
            given = (*site.slurm_options, *spec.slurm_options)
            names_gpus = any(option.startswith(_GPU_OPTIONS) for option in given)
            defaults["--gres"] = f"gpu:{job.gpus_to_see}" if job.gpus and not names_gpus else None
            defaults["--cpus-per-task"] = str(job.cpus) if job.cpus > 1 else None
        typed = {
            "--nodes": spec.nodes,
            "--cpus-per-task": spec.cpus,
            "--gres": spec.gpus and f"gpu:{spec.gpus}",
            "--mem": spec.memory_gb and f"{math.ceil(spec.memory_gb * 1e9 / 2**20)}M",
        }
        ours = [f"{option}={value}" for option, value in defaults.items() if value]
        options = [f"{option}={value}" for option, value in typed.items() if value]
        options += spec.slurm_options
        if job.state == State.PILOTING:  # a short job gets a node sooner
            minutes = math.ceil((spec.pilot_time_s or LIMIT_S) / 60) + _PILOT_SPARE_MINUTES
            options.append(f"--time={minutes}")
        # The site's lines come before the script's, and what was typed beats both.
        return replace(
            super()._order(job),
            script=bool(lines),
            uses_srun=uses_srun,
            directives=[*map(directives.line_for, (*ours, *site.slurm_options)), *lines],
            sbatch_options=options,
        )

    def confirmation(self, news: News) -> str | None:
        return news.slurm_id and f"Handed over to {self.name}, as Slurm job {news.slurm_id}."

    def hindrance(self, news: News) -> str | None:
        queued = news.slurm_reason not in _NO_REASON
        return f"In Slurm's queue: {news.slurm_reason}." if queued else news.trouble

    def result(self, news: News) -> RunResult:
        """Slurm knows better than the supervisor why a job that it ended has ended."""
        result, state = super().result(news), news.slurm_ending
        survived = state == "OUT_OF_MEMORY" and result.exit_code == 0
        if not state or survived or result.ending not in ("exited", "lost", "not_started"):
            return result
        detail = ENDINGS[state] + " before it started" * (result.ending == "not_started")
        return replace(
            result, ending="revoked" if state == "CANCELLED" else "evicted", detail=detail
        )
