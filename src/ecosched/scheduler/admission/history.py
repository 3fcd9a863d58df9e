"""Whether a job's files have changed: since its earlier runs, or since it was submitted."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from ecosched.scheduler.jobs.job import Job
from ecosched.scheduler.jobs.store import Store
from ecosched.tracker.launch import Launch
from ecosched.tracker.workspace import edits
from ecosched.tracker.workspace.mirror import is_environment
from ecosched.tracker.workspace.paths import argument_paths, is_within

MOST_RUNS = 5
_MOST_ENTRIES = 20_000
_SCRIPT_BYTES = 1_000_000
_CLOCK_SLACK_S = 0.05  # file times come from a coarser clock than ours
_CODE = (".py", ".sh", ".r", ".jl", ".js", ".pl", ".rb", ".so")
_SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")
# Variables that differ from one terminal to the next, and mean nothing to a job.
_OF_THE_TERMINAL = re.compile(
    r"_|SHLVL|(OLD)?PWD|COLUMNS|LINES|DISPLAY|STY|WINDOW(ID)?|LS_COLORS|COLORTERM|PS\d|GPG_TTY|"
    r"KRB5CCNAME|XAUTHORITY|INVOCATION_ID|JOURNAL_STREAM|"
    r"(SSH|TERM|TMUX|XDG_SESSION|DBUS|VSCODE|GNOME|KONSOLE|KITTY|ITERM|WT|WSL|ECOSCHED).*"
)


def fingerprint(job: Job, launch: Launch) -> str:
    """Equal for jobs that are launched alike. Many scripts take settings from the environment."""
    environment = sorted(
        x for x in launch.environment.items() if not _OF_THE_TERMINAL.fullmatch(x[0])
    )
    spec = job.spec
    where: list[object] = [os.uname().nodename, launch.directory, launch.cpu_ids, spec.gpus]
    if spec.sites:
        where += [spec.sites, spec.exported, spec.nodes, spec.cpus, spec.slurm_options]
    return hashlib.sha256(json.dumps([launch.argv, environment, where]).encode()).hexdigest()[:24]


def _walk(top: str, skipped: str) -> Iterator[str]:
    """Breadth first, so that a huge data folder cannot hide the code beside it."""
    pending, left = [top], _MOST_ENTRIES
    for folder in pending:
        with suppress(OSError), os.scandir(folder) as listing:
            for entry in listing:
                if (
                    entry.name.startswith(".")
                    or entry.name == "__pycache__"
                    or entry.path == skipped
                ):
                    continue
                if (left := left - 1) < 0:
                    return
                yield entry.path
                if entry.is_dir() and not is_environment(entry.path):
                    pending.append(entry.path)


def _relevant_paths(launch: Launch, state_folder: str) -> Iterator[str]:
    """Code and settings, and whatever the arguments or the script's text name."""
    text = " ".join(launch.argv)
    with suppress(OSError), open(launch.script or os.devnull, errors="replace") as script:
        text += script.read(_SCRIPT_BYTES)
    words = set(re.findall(r"[\w.-]+", text))
    directory = os.path.realpath(launch.directory)
    for top in {directory, os.path.dirname(launch.script or "") or directory}:
        for path in _walk(top, state_folder):
            named = path[len(top) :].lstrip("/").split("/")[0] in words
            if named or path.lower().endswith(_CODE + _SETTINGS):
                yield path
    yield launch.argv[0]
    for path in argument_paths(launch):
        if not is_within(directory, path):
            yield path
            yield from _walk(path, state_folder)


def earlier_runs(store: Store, job: Job, launch: Launch) -> list[Job]:
    """Successful jobs like this one since which none of its files has changed, newest first."""
    alike = store.successes(job, MOST_RUNS)
    return still_valid(alike, launch, str(store.home.state)) if alike else []


def still_valid(alike: list[Job], launch: Launch, state_folder: str) -> list[Job]:
    spans = [(j.started_at or 0, j.siting.results_at or j.finished_at or 0) for j in alike]
    changed_at = 0.0
    for path in _relevant_paths(launch, state_folder):
        with suppress(OSError):
            at = os.stat(path).st_ctime  # unlike mtime, copying or moving cannot set it back
            is_output = any(
                start - _CLOCK_SLACK_S <= at <= end + _CLOCK_SLACK_S for start, end in spans
            )
            was_input = any(path in j.captured.digests for j in alike) and not path.endswith(
                ".json"
            )
            if not is_output or was_input or path.lower().endswith(_CODE):
                changed_at = max(changed_at, at)
    # A snapshot and a site both take the files some time before the run starts.
    taken = (j.submitted_at if j.spec.snapshot or j.siting.offers else j.started_at for j in alike)
    return [job for job, at in zip(alike, taken, strict=True) if changed_at < (at or 0)]


_MOST_MODULES = 200
_WATCHED = (".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".gin", ".py", ".sh")


def digests(launch: Launch) -> dict[str, str]:
    """Of the script, the modules beside it and the settings files that its arguments name."""
    paths = [p for p in argument_paths(launch) if p.endswith(_WATCHED)]
    if launch.script:
        beside = glob.glob(os.path.join(glob.escape(os.path.dirname(launch.script)), "*.py"))
        paths += [launch.script, *sorted(beside)[:_MOST_MODULES]]
    return {
        path: digest for path in paths if os.path.isfile(path) and (digest := edits.digest(path))
    }
