"""The process that meters a tracked block, and stands in the queue as its supervisor.

It holds the run's lock and claim before the job's row exists, so no tick starts anything for it.
"""

import json
import os
import select
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from ecosched import atomic, config, locks
from ecosched.cli import arguments, grid_options, session
from ecosched.cli.grid_options import GridOptions
from ecosched.errors import EcoschedError, InputError
from ecosched.home import Home
from ecosched.scheduler import submission
from ecosched.scheduler.jobs import Job, Kind
from ecosched.scheduler.queue import Queue
from ecosched.scheduler.records import Request
from ecosched.tracker import hook_folder
from ecosched.tracker.processes import RUN_MARKER, Identity, ProcessTree
from ecosched.tracker.recorder import Recorder
from ecosched.tracker.rundir import Ending, ProgressSpec, RunResult, Sample
from ecosched.tracking.tally import Tally

_SAMPLE_S = 1.0


class Meter:
    def __init__(self, pid: int, cleanup: ExitStack) -> None:
        self._pid, self._cleanup = pid, cleanup
        self.running = False

    def start(self, command: list[str], epochs: int | None, **texts: str | None) -> dict[str, Any]:
        home = Home.find()
        settings = config.load(home.config)
        self._grid = GridOptions(texts["region"], texts["intensity"]).pick(settings)
        request = Request(
            command=command,
            directory=os.getcwd(),
            pue=grid_options.pue(texts["pue"], self._grid, settings),
            progress=ProgressSpec(epochs),
            max_co2_g=arguments.grams(texts["max_co2"]),
            max_energy_kwh=arguments.kwh(texts["max_energy"]),
            project=os.environ.get("ECOSCHED_PROJECT") or None,
        )
        warnings, job = [], None
        if RUN_MARKER not in os.environ:  # or else the job around this block is on record already
            try:
                job = self._register(home, texts["name"], request)
            except InputError:
                raise
            except (EcoschedError, OSError) as error:
                warnings.append(f"This run will not be in `ecosched report`. {error}")
        stored_id = job.id if job else None
        if not job:
            scratch = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
            job = self._register(Home(scratch, home.config), texts["name"], request)
        self._recorder = Recorder(self._run, self._run.spec(), ProcessTree(root=self._pid))
        self._recorder.start(Sample(time.time(), 0, 0, 0, 0, 0), from_birth=False)
        self._tally = Tally(job, self._queue.folder(job), self._recorder.last)
        self.running = True
        return {"id": stored_id, "warnings": warnings}

    def _register(self, home: Home, name: str | None, request: Request) -> Job:
        self._queue = Queue(home)
        self._queue.check_owner()
        job = submission.draft(self._queue, Kind.TRACKED, name, request, self._grid, time.time())
        folder = self._queue.folder(job)
        self._run = folder.run("run-1")
        atomic.make_private_dir(self._run.path)
        locks.try_lock(self._run.lock)  # held until this process exits
        self._run.claim()
        if self._grid.rows:
            folder.keep_intensity(self._grid.rows.between(job.submitted_at, self._grid.rows.end))
        return submission.run_now(self._queue, job)

    def read(self) -> dict[str, Any]:
        self._tally.add(self._recorder.sample())
        return {"actual": astuple(self._tally.actual(self._recorder.methods))}

    def end_epoch(self) -> dict[str, Any]:
        reply, tally = self.read(), self._tally
        predicted = tally.end_epoch()
        self._tell_outer_job()
        if predicted:
            with suppress(EcoschedError), self._queue.exclusive():
                job = self._queue.store.get(tally.job.id or 0)
                values = {"estimate": tally.job.estimate, "prediction": tally.job.prediction}
                self._queue.store.change(job, None, **values)
        return reply | {
            "predicted": predicted and astuple(predicted),
            "settled": tally.is_settled,
            "over_budget": tally.over_budget(),
        }

    def _tell_outer_job(self) -> None:
        """Under `ecosched submit`, the block's epochs serve the pilot as progress."""
        folder, total = (
            os.environ.get(hook_folder.VARIABLE),
            self._tally.job.request.progress.epochs,
        )
        if folder and total:
            bar = f"Epochs: 0%| | {self._tally.epochs_ended}/{total} []"
            marks = Path(folder, f"{os.getpid()}.marks")
            with suppress(OSError), open(marks, "a", opener=atomic.private_opener) as file:
                file.write(json.dumps({"time": time.time(), "text": bar}) + "\n")

    def stop(self, ending: Ending, failure: str | None) -> dict[str, Any]:
        reply = self.read()
        self.running = False
        result = RunResult(ending, self._recorder.last.time, int(bool(failure)))
        if ending == "over_budget":
            result = replace(result, detail=self._tally.budgets())
        elif failure:
            result = replace(result, detail=f"raised {failure}")
        self._conclude(result)
        return reply

    def abandon(self) -> None:
        """The program went without a word. The last sample is the last that saw it."""
        self._conclude(RunResult("lost", self._recorder.last.time))

    def _conclude(self, result: RunResult) -> None:
        with suppress(EcoschedError, OSError):  # any later command settles it
            self._run.write_result(result)
            session.advance(self._queue)


def _answer(meter: Meter, line: bytes) -> None:
    request = json.loads(line)
    try:
        reply = getattr(meter, request["verb"])(**request["arguments"])
    except EcoschedError as error:
        reply = {"error": [error.cause, error.remedy], "is_input": isinstance(error, InputError)}
    with suppress(BrokenPipeError):
        os.write(1, json.dumps(reply | {"number": request["number"]}).encode() + b"\n")


def main(pid: str) -> None:
    program, pending = Identity.of(int(pid)), b""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with ExitStack() as cleanup:
        meter = Meter(int(pid), cleanup)
        while True:
            if select.select([0], [], [], _SAMPLE_S)[0]:
                if not (chunk := os.read(0, 65536)):
                    break
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    _answer(meter, line)
            elif not program.find():  # a forked child may still hold the pipe open
                break
            elif meter.running:
                meter.read()
        if meter.running:
            meter.abandon()


if __name__ == "__main__":
    main(*sys.argv[1:])
