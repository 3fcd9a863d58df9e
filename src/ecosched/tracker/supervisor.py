"""One detached process per run. It starts the job, meters it, and writes the result.

- It holds the run's lock for life, and never touches the database.
- It starts the job only if it wins the claim. Started on a run that is already claimed, it
  watches whatever is left of that job instead, so starting it again is always safe.
- The job leads its own session and writes to files, so it outlives its supervisor.
- It writes a result only once no process of the job is left.
"""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path

from ecosched import atomic, units
from ecosched.errors import EcoschedError
from ecosched.tracker import pilot, processes, snapshot
from ecosched.tracker.isolation import Isolation, remove_tree
from ecosched.tracker.launch import Launch
from ecosched.tracker.meters import Meters
from ecosched.tracker.pilot_watch import PilotWatch
from ecosched.tracker.processes import Identity, ProcessTree
from ecosched.tracker.rundir import Ending, MeterState, RunDir, RunResult, Sample

GRACE_S = 10.0
_PILOT_GRACE_S = 2.0
_SAMPLE_S = 1.0
_BRIEF_SAMPLE_S = 0.1  # for pilots, and the first second of any run
_POLL_S = 0.25
_STRAY_IDLE_S = 10.0
_STRAY_BUSY_CPU_S = 0.1


class Supervisor:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._spec = run.spec()
        self._tree = ProcessTree()
        self._meters = Meters(self._spec.gpus, self._spec.gpus_reserved)
        self._published = MeterState()
        self._pilot: PilotWatch | None = None
        self._job: subprocess.Popen[bytes] | None = None
        self._adopted: Identity | None = None
        self._stopping: Ending | None = None
        self._signalled: int | None = None
        self._kill_at_s: float | None = None
        self._notes: list[str] = []
        self._wake, wake_writer = os.pipe()
        os.set_blocking(wake_writer, False)
        signal.set_wakeup_fd(wake_writer, warn_on_full_buffer=False)
        # Handlers, unlike an ignored signal, do not pass to the job.
        for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, lambda *_: None)

    def supervise(self) -> RunResult:
        result = self._start_and_watch() if self._run.claim() else self._adopt_and_watch()
        if self._spec.snapshot and not self._spec.pilot:
            self._notes += snapshot.bring_back(self._spec.snapshot)
        return replace(result, notes=self._notes)

    def _start_and_watch(self) -> RunResult:
        if self._run.stop_signal():
            return RunResult("cancelled", time.time())
        with ExitStack() as cleanup:
            try:
                self._start(cleanup)
            except (OSError, subprocess.SubprocessError, EcoschedError) as error:
                return RunResult("not_started", time.time(), detail=self._explain(error))
            finished_at = self._watch(Sample(time.time(), 0, 0, 0, 0, 0))
        assert self._job
        status = self._job.returncode
        exit_code = 128 - status if status < 0 else status
        detail = (
            f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else ""
        )
        return RunResult(self._stopping or "exited", finished_at, exit_code, detail)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, OSError) and error.filename:
            return f"{error.strerror}: {error.filename}"
        return str(error).replace("\n", " ")

    def _start(self, cleanup: ExitStack) -> None:
        launch = Launch.load(Path(self._spec.launch_file))
        if not launch:
            raise EcoschedError("its saved environment is gone")
        if not os.path.isdir(launch.directory):
            raise EcoschedError(f"its working directory, {launch.directory}, is gone")
        os.umask(launch.umask)
        extra = {processes.RUN_MARKER: str(self._run.path)}
        if self._spec.visible_gpus is not None:
            extra["CUDA_VISIBLE_DEVICES"] = self._spec.visible_gpus
        isolation = None
        if self._spec.pilot:
            self._pilot = PilotWatch(self._run, self._spec.pilot, launch)
            isolation = Isolation(launch, self._spec.pilot)
            cleanup.callback(lambda: self._notes.extend(isolation.close()))
            isolation.open()
            launch, extra = isolation.launch, extra | pilot.ENVIRONMENT
            output = errors = self._pilot.job_output
        else:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            output = errors = atomic.private_opener(str(self._run.output), flags)
            if self._spec.foreground:
                errors = atomic.private_opener(str(self._run.errors), flags)

        def prepare() -> None:
            # The child names itself before exec, so no crash can leave a job unaccounted for.
            atomic.write_json(
                self._run.process_file, asdict(Identity.of(os.getpid())), durable=False
            )
            try:
                if isolation:
                    isolation.enter()
            except OSError as error:
                os.write(2, f"ecosched could not isolate the pilot: {error}\n".encode())
                os._exit(126)
            launch.apply_limits()

        processes.keep_orphans()
        self._job = subprocess.Popen(
            launch.argv,
            cwd=launch.directory,
            env={"PYTHONUNBUFFERED": "1"} | launch.environment | extra,
            stdout=output,
            stderr=errors,
            start_new_session=True,
            preexec_fn=prepare,
        )

    def _adopt_and_watch(self) -> RunResult:
        stored = atomic.read_json(self._run.process_file)
        self._adopted = Identity(**stored) if stored else None
        leader = self._adopted and self._adopted.find()
        survivors = processes.marked_processes(str(self._run.path)) + ([leader] if leader else [])
        self._tree.adopt(survivors)
        now = time.time()
        last = self._run.last_sample() or Sample(now, 0, 0, 0, 0, 0)
        finished_at = last.time
        if survivors:
            gap_s = max(now - last.time, 0)
            self._meters.note(
                f"The supervisor was replaced; {units.duration(gap_s)} went unmetered."
            )
            if self._spec.pilot:  # its output went with the supervisor that read it
                self._stop("lost", signal.SIGKILL)
            finished_at = self._watch(last._replace(time=now, elapsed_s=last.elapsed_s + gap_s))
        if self._spec.pilot:
            remove_tree(self._spec.pilot.scratch)
        return RunResult(self._stopping or "lost", finished_at)

    def _watch(self, first: Sample) -> float:
        """Meter the job until none of it is left, and return when that was."""
        usage = self._tree.usage()
        if self._job and not self._pilot:  # what it used before this reading is the job's too
            usage = replace(usage, cpu_s=0.0)
        sample = self._meters.start(usage, first, self._run.meter_state())
        began_s = sampled_s = busy_s = time.monotonic()
        busy_cpu_s = 0.0
        self._record(sample)
        while True:
            brief = self._pilot or self._stopping or sampled_s - began_s < _SAMPLE_S
            due_s = sampled_s + (_BRIEF_SAMPLE_S if brief else _SAMPLE_S)
            self._wait(min(due_s - time.monotonic(), _POLL_S), began_s)
            now_s = time.monotonic()
            leader_alive = self._leader_alive()
            over = not leader_alive and self._nothing_is_left()
            if over or now_s >= due_s:
                sample, sampled_s = self._sample(sample), now_s
                if self._pilot and not self._stopping:
                    enough = self._pilot.has_seen_enough(now_s - began_s)
                    if enough and not over:
                        self._stop("piloted", signal.SIGTERM)
            if over:
                while self._pilot and self._pilot.read(None):
                    pass
                return sample.time
            if leader_alive or sample.cpu_s - busy_cpu_s > _STRAY_BUSY_CPU_S:
                busy_s, busy_cpu_s = now_s, sample.cpu_s
            self._enforce(stray_idle_s=now_s - busy_s)

    def _wait(self, timeout_s: float, began_s: float) -> None:
        sources = [self._wake, *([self._pilot.source] if self._pilot else [])]
        ready, _, _ = select.select(sources, [], [], max(timeout_s, 0))
        if self._wake in ready:
            os.read(self._wake, 4096)
        if self._pilot and self._pilot.source in ready:
            self._pilot.read(None if self._stopping else time.monotonic() - began_s)

    def _enforce(self, stray_idle_s: float) -> None:
        requested = self._run.stop_signal()
        failed = bool(self._job and self._job.returncode)
        if requested and (self._stopping != "cancelled" or requested != self._signalled):
            self._stop("cancelled", requested)
        elif not self._stopping and (stray_idle_s > _STRAY_IDLE_S or (self._pilot and failed)):
            # Background work may carry on after its launcher, but not hold the slot while idle.
            self._notes.append("Processes that the job left behind were stopped.")
            self._stop("exited" if self._job else "lost", signal.SIGTERM)
        if self._kill_at_s and time.monotonic() >= self._kill_at_s:
            self._tree.signal(signal.SIGKILL)

    def _stop(self, ending: Ending, signal_number: int) -> None:
        if ending == "piloted" and self._job and self._job.returncode:
            ending = "exited"
        self._stopping, self._signalled = ending, signal_number
        self._tree.signal(signal_number)
        self._tree.signal(signal.SIGCONT)  # a stopped process ignores all else
        grace_s = _PILOT_GRACE_S if self._spec.pilot else GRACE_S
        self._kill_at_s = self._kill_at_s or time.monotonic() + grace_s

    def _reap(self) -> bool:
        """Collect the children that have ended. False once there are none at all."""
        try:
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if self._job and self._job.returncode is None and reaped[0] == self._job.pid:
                    self._job.returncode = os.waitstatus_to_exitcode(reaped[1])
        except ChildProcessError:
            return False
        return True

    def _nothing_is_left(self) -> bool:
        # A walk of the tree can miss a process that is being re-parented; waitpid cannot.
        if self._reap() or self._tree.alive():
            return False
        if not self._job:  # an adopted job's orphans are not our children
            self._tree.adopt(processes.marked_processes(str(self._run.path)))
        return not self._tree.alive()

    def _leader_alive(self) -> bool:
        self._reap()
        if self._job:
            return self._job.returncode is None
        return bool(self._adopted and self._adopted.find())

    def _sample(self, previous: Sample) -> Sample:
        try:
            sample = self._meters.sample(self._tree.usage())
        except Exception as error:
            self._meters.note(f"A meter failed ({type(error).__name__}); the record has gaps.")
            sample = previous._replace(time=time.time())
        self._record(sample)
        return sample

    def _record(self, sample: Sample) -> None:
        # Totals are cumulative, so a write lost to a full disk costs only detail.
        with suppress(OSError):
            self._run.append_sample(sample)
            if (state := self._meters.state()) != self._published:
                atomic.write_json(self._run.meters_file, asdict(state), durable=False)
                self._published = state


def main(path: str, lock: str) -> None:
    os.set_inheritable(int(lock), False)
    run = RunDir(Path(path))
    if run.result():
        return
    result = Supervisor(run).supervise()
    while run.path.exists():
        try:
            return run.write_result(result)
        except OSError:  # a full disk; this process alone knows the exit code
            time.sleep(5)


if __name__ == "__main__":
    main(*sys.argv[1:])
