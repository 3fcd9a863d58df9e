"""Finding earlier runs of the same command on the same files. In doubt, there are none."""

import hashlib
import json
import os
import re
import socket
from collections.abc import Iterator
from contextlib import suppress

from ecosched.scheduler.jobs.job import Job
from ecosched.scheduler.jobs.store import Store
from ecosched.tracker.launch import Launch
from ecosched.tracker.workspace.mirror import is_environment
from ecosched.tracker.workspace.paths import argument_paths, is_within

_MOST_RUNS = 5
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
    where = [socket.gethostname(), launch.directory, launch.cpu_ids, job.request.gpus]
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


def earlier_runs(store: Store, job: Job, launch: Launch, state_folder: str) -> list[Job]:
    """Successful jobs like this one since which none of its files has changed, newest first."""
    alike = [j for j in store.successes(job.fingerprint or "", _MOST_RUNS) if j.actual]
    return still_valid(alike, launch, state_folder) if alike else []


def still_valid(alike: list[Job], launch: Launch, state_folder: str) -> list[Job]:
    spans = [(j.started_at or 0, j.finished_at or 0) for j in alike]
    changed_at = 0.0
    for path in _relevant_paths(launch, state_folder):
        with suppress(OSError):
            at = os.stat(path).st_ctime  # unlike mtime, copying or moving cannot set it back
            is_output = any(
                start - _CLOCK_SLACK_S <= at <= end + _CLOCK_SLACK_S for start, end in spans
            )
            was_input = any(path in j.request.digests for j in alike) and not path.endswith(".json")
            if not is_output or was_input or path.lower().endswith(_CODE):
                changed_at = max(changed_at, at)
    return [
        j
        for j in alike
        if changed_at < (j.submitted_at if j.request.snapshot else j.started_at or 0)
    ]
