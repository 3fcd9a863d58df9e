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
from dataclasses import asdict, replace
from pathlib import Path

from ecosched import __version__
from ecosched.scheduler.backends.far import slurm
from ecosched.scheduler.backends.far.folder import Launcher, SiteRun
from ecosched.scheduler.backends.far.processes import Processes
from ecosched.scheduler.backends.protocol import (
    PROTOCOL,
    REVISION,
    News,
    Parcel,
    Reply,
    Request,
    Wish,
)
from ecosched.system import atomic
from ecosched.system.atomic import remove_tree
from ecosched.tracker.meters import hardware, nvidia
from ecosched.tracker.records import StopRequest, from_stored

_MOST_BYTES = 16_000_000  # of logs, in one reply
_LONGEST_S = 30.0  # of launching; the rest waits for the next visit


def _describe(root: Path, request: Request) -> Reply:
    atomic.write_text(atomic.make_private_dir(root / "projects") / ".writable", "")
    return Reply(
        trouble=slurm.trouble_with(request.partition) if request.slurm else None,
        cpus=hardware.usable_cpus(),
        gpus=[gpu.name for gpu in nvidia.list_gpus()],
        rsync=bool(shutil.which("rsync")),
    )


def _prune(project: Path, wanted: list[str]) -> None:
    """Remove from our copy what the user's folder no longer has."""
    kept = {str(part) for path in map(Path, wanted) for part in (path, *path.parents)}
    for folder, subfolders, names in os.walk(atomic.make_private_dir(project)):
        for path in (Path(folder, name) for name in (*names, *subfolders)):
            if str(path.relative_to(project)) not in kept:
                remove_tree(path)
                path.unlink(missing_ok=True)


def _store(run: SiteRun, parcel: Parcel) -> str | None:
    """Why it could not be stored, if it could not."""
    try:
        atomic.make_private_dir(run.path)
        if parcel.order.project:
            run.copy_project(run.root / "projects" / parcel.order.project)
        run.write_spec(parcel.spec)
        atomic.write_json(run.order_file, asdict(parcel.order))
    except OSError as error:
        _forget(run)
        return str(error)[:400]
    return None


def _forget(run: SiteRun) -> None:
    run.order_file.unlink(missing_ok=True)  # before the claim goes
    remove_tree(run.work)
    remove_tree(run.path)


def _obey(run: SiteRun, wish: Wish) -> None:
    if wish.stop and (stop := StopRequest(*wish.stop)) != run.stop_request():
        run.request_stop(*stop)
    elif wish.want == "stop" and not run.stop_request():
        run.request_stop(signal.SIGTERM)
    if wish.paused:
        run.request_pause(wish.resume_at)
    elif run.pause_file.exists():
        run.request_resume()


class Visit:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._left_bytes = _MOST_BYTES
        self._launch_until = time.monotonic() + _LONGEST_S
        self.more = False

    def news_of(self, run: SiteRun, wish: Wish) -> News:
        launcher = self._launcher
        if not run.order_file.exists():
            alive = launcher.is_alive(run)
            return News("unknown") if alive else News("gone", unstarted=launcher.release(run))
        if wish.want != "run" and not run.result() and run.withdraw():
            launcher.release(run)
            return News("withdrawn")
        if not run.result():
            if run.is_withdrawn():
                return News("withdrawn")
            _obey(run, wish)
            in_time = time.monotonic() < self._launch_until
            self.more |= not in_time
            launcher.tend(run, wish.start_at if in_time else None)
        result, told = run.result(), run.start()  # the result first: the logs are then whole
        news = News("waiting", told=told[0] if told else None)
        if result or run.has_started():
            logs, whole = self._logs(run, wish.have)
            notes = {p.name: atomic.read_json(p) for p in (run.meters_file, run.progress_file)}
            waited_s = (atomic.read_json(run.began_file) or {}).get("waited_s")
            news = replace(news, stage="running", logs=logs, notes=notes, waited_s=waited_s)
            news = replace(news, frozen=run.paused_file.exists() and run.is_pause_wanted())
            # A launcher may yet say that it ended a job which seems to have failed.
            failed = result and result.ending == "exited" and result.exit_code
            in_doubt = failed and not launcher.trouble and launcher.is_alive(run)
            if result and whole and not in_doubt:
                written = [] if run.spec().pilot else run.written_files()
                news = replace(news, stage="over", result=result, written=written)
        return launcher.describe(run, news)

    def _logs(self, run: SiteRun, have: dict[str, int]) -> tuple[dict[str, str], bool]:
        added, whole = {}, True
        for path in run.logs:
            with suppress(OSError), open(path, "rb") as file:
                file.seek(have.get(path.name, 0))
                if chunk := file.read(self._left_bytes):
                    added[path.name] = base64.b64encode(chunk).decode()
                self._left_bytes -= len(chunk)
                whole = whole and (self._left_bytes > 0 or not file.read(1))
        self.more |= not whole
        return added, whole


def _visit(root: Path, request: Request) -> Reply:
    for name, wanted in request.projects.items():
        _prune(root / "projects" / name, wanted)
    stored = {name: _store(SiteRun(root, name), parcel) for name, parcel in request.orders.items()}
    runs = [SiteRun(root, name) for name in request.runs]
    launcher: Launcher = slurm.Slurm(runs) if request.slurm else Processes()
    visit, news = Visit(launcher), {}
    for run in runs:
        try:
            news[run.name] = visit.news_of(run, request.runs[run.name])
        except OSError as error:  # one run's trouble must not hide the others' news
            news[run.name] = News("unknown", str(error))
    for run in (SiteRun(root, name) for name in request.forget):
        launcher.release(run)
        _forget(run)
    return Reply(trouble=launcher.trouble, stored=stored, news=news, more=visit.more)


def answer(request: Request) -> Reply:
    if request.protocol != PROTOCOL:
        return Reply(f"it has ecosched {__version__}, which does not match this one")
    root = Path(request.root).expanduser().absolute()
    if request.slurm_conf:
        os.environ["SLURM_CONF"] = request.slurm_conf
    try:
        if request.runs and not root.parent.exists():  # a disk that is not mounted
            return Reply(f"{root.parent} is missing")
        reply = (_describe if request.do == "describe" else _visit)(root, request)
    except OSError as error:
        reply = Reply(str(error))
    return replace(reply, root=str(root))


def main() -> None:
    asked_at, request = time.time(), from_stored(Request, json.load(sys.stdin))
    reply = replace(answer(request), time=asked_at, version=__version__, revision=REVISION)
    sys.stdout.buffer.write(reply.encode(request.slurm))
