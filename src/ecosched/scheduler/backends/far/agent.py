"""One visit to a site: a request on stdin, a reply on stdout. Any visit may be repeated or cut off.

A run's order is stored on one visit and launched on a later one. So an order whose receipt was
lost never runs, and a launched one whose folder is gone is never stored again.
"""

import base64
import json
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ecosched import __version__
from ecosched.scheduler.backends.far import slurm
from ecosched.scheduler.backends.far.folder import SiteRun
from ecosched.scheduler.backends.far.processes import Processes
from ecosched.scheduler.backends.protocol import PROTOCOL, REPLY_MARK
from ecosched.system import atomic
from ecosched.system.atomic import remove_tree

Message = dict[str, Any]
Launcher = Processes | slurm.Slurm
_MOST_BYTES = 16_000_000  # of logs, in one reply
_LONGEST_S = 30.0  # of launching; the rest waits for the next visit


def _describe_site(root: Path, request: Message) -> Message:
    from ecosched.tracker.meters import hardware, nvidia

    hardware_seen = {
        "cpus": hardware.usable_cpus(),
        "gpus": [gpu.name for gpu in nvidia.list_gpus()],
    }
    atomic.write_text(atomic.make_private_dir(root / "projects") / ".writable", "")
    trouble = None
    if request["slurm"]:
        try:
            partitions = slurm.ask("sinfo", "-h", "-a", "-o%R").split()
            if request["partition"] and not set(request["partition"].split(",")) <= set(partitions):
                trouble = f"No partition is named {request['partition']}: {', '.join(partitions)}"
        except slurm.SlurmError as error:
            trouble = f"Slurm does not answer: {error}"
    return hardware_seen | {"trouble": trouble, "rsync": bool(shutil.which("rsync"))}


def _prune(project: Path, wanted: list[str]) -> None:
    """Remove from our copy what the user's folder no longer has."""
    kept = {str(part) for path in map(Path, wanted) for part in (path, *path.parents)}
    for folder, subfolders, names in os.walk(atomic.make_private_dir(project)):
        for path in (Path(folder, name) for name in (*names, *subfolders)):
            if str(path.relative_to(project)) not in kept:
                remove_tree(path)
                path.unlink(missing_ok=True)


def _store(run: SiteRun, order: Message, spec: Message) -> str | None:
    """Why it could not be stored, if it could not."""
    try:
        atomic.make_private_dir(run.path)
        if order["project"]:
            run.copy_project(run.root / "projects" / order["project"])
        atomic.write_json(run.spec_file, spec)
        atomic.write_json(run.order_file, order)
    except OSError as error:
        _forget(run)
        return str(error)[:400]
    return None


def _forget(run: SiteRun) -> None:
    run.order_file.unlink(missing_ok=True)  # before the claim goes
    remove_tree(run.work)
    remove_tree(run.path)


class Visit:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._left_bytes = _MOST_BYTES
        self._launch_until = time.monotonic() + _LONGEST_S
        self.more = False

    def news_of(self, run: SiteRun, wish: Message) -> Message:
        launcher = self._launcher
        if not run.order_file.exists():
            if launcher.is_alive(run):
                return {"stage": "unknown"}
            return {"stage": "gone", "unstarted": launcher.release(run)}
        if wish["want"] != "run" and not run.result() and run.withdraw():
            launcher.release(run)
        elif wish["want"] == "stop" and not run.stop_request():
            run.request_stop(signal.SIGTERM)
        if run.is_withdrawn() and not run.result():
            return {"stage": "withdrawn"}
        if not run.result():
            in_time = time.monotonic() < self._launch_until
            self.more |= not in_time
            launcher.tend(run, wish["start_at"] if in_time else None)
        result, told = run.result(), run.start()  # the result first: the logs are then whole
        news: Message = {"stage": "waiting", "told": told and told[0]}
        if result or run.has_started():
            logs, whole = self._logs(run, wish["have"])
            notes = (run.meters_file, run.progress_file)
            news |= atomic.read_json(run.began_file) or {}
            news |= {"logs": logs, "notes": {p.name: atomic.read_json(p) for p in notes}}
            news["stage"] = "running"
            # Slurm may yet say that it ended a job which seems to have failed.
            failed = result and result.ending == "exited" and result.exit_code
            if (
                result
                and whole
                and not (failed and not launcher.trouble and launcher.is_alive(run))
            ):
                written = [] if run.spec().pilot else run.written_files()
                news |= {"stage": "over", "result": asdict(result), "written": written}
        return news | launcher.describe(run)

    def _logs(self, run: SiteRun, have: dict[str, int]) -> tuple[dict[str, str], bool]:
        added, whole = {}, True
        for path in (run.samples_file, run.epochs_file, run.output, run.errors):
            with suppress(OSError), open(path, "rb") as file:
                file.seek(have.get(path.name, 0))
                if chunk := file.read(self._left_bytes):
                    added[path.name] = base64.b64encode(chunk).decode()
                self._left_bytes -= len(chunk)
                whole = whole and (self._left_bytes > 0 or not file.read(1))
        self.more |= not whole
        return added, whole


def _visit(root: Path, request: Message) -> Message:
    for name, wanted in request["projects"].items():
        _prune(root / "projects" / name, wanted)
    stored = {n: _store(SiteRun(root, n), **parts) for n, parts in request["orders"].items()}
    runs = [SiteRun(root, name) for name in request["runs"]]
    launcher = slurm.Slurm(runs) if request["slurm"] else Processes()
    visit, news = Visit(launcher), {}
    for run in runs:
        try:
            news[run.name] = visit.news_of(run, request["runs"][run.name])
        except OSError as error:  # one run's trouble must not hide the others' news
            news[run.name] = {"stage": "unknown", "trouble": str(error)}
    for run in (SiteRun(root, name) for name in request["forget"]):
        launcher.release(run)
        _forget(run)
    return {"stored": stored, "news": news, "trouble": launcher.trouble, "more": visit.more}


def answer(request: Message) -> Message:
    if request["protocol"] != PROTOCOL:
        return {"error": f"it has ecosched {__version__}, which does not match this one"}
    root = Path(request["root"]).expanduser().absolute()
    if request["slurm_conf"]:
        os.environ["SLURM_CONF"] = request["slurm_conf"]
    try:
        if request["do"] == "describe":
            reply = _describe_site(root, request)
        elif request["runs"] and not root.parent.exists():  # a disk that is not mounted
            return {"error": f"{root.parent} is missing"}
        else:
            reply = _visit(root, request)
    except OSError as error:
        return {"error": str(error)}
    return reply | {"root": str(root), "version": __version__}


def main() -> None:
    asked_at = time.time()
    reply = answer(json.load(sys.stdin)) | {"time": asked_at}
    sys.stdout.buffer.write(b"\n" + REPLY_MARK + json.dumps(reply).encode() + b"\n")
