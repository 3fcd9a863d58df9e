"""One detached process per run. It starts the job, meters it, and writes the result.

- It holds the run's lock for life, and never touches the database.
- It starts the job only if it wins the claim. Started on a run that is already claimed, it
  watches whatever is left of that job instead, so starting it again is always safe.
- The job leads its own session and writes to files, so it outlives its supervisor.
- It writes a result only once no process of the job is left.
"""

import math
import os
import select
import signal
import subprocess
import time
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ecosched.errors import EcoschedError
from ecosched.formats import units
from ecosched.system import atomic, workers
from ecosched.tracker import gpu_view, processes
from ecosched.tracker.inheritance import Reach
from ecosched.tracker.launch import Launch, stdin_beside
from ecosched.tracker.processes import Identity, ProcessTree
from ecosched.tracker.progress import pilot
from ecosched.tracker.progress.hook_folder import HookFolder
from ecosched.tracker.records import Budget, Ending, RunResult, RunSpec, Sample, StopRequest
from ecosched.tracker.run import mlflow_notes
from ecosched.tracker.run.checkpoint import Checkpoint
from ecosched.tracker.run.folder import GRACE_S, RunDir
from ecosched.tracker.run.hold import Hold
from ecosched.tracker.run.pausing import Pauser
from ecosched.tracker.run.recorder import Recorder
from ecosched.tracker.run.watch import PilotWatch, RunWatch

if TYPE_CHECKING:
    from ecosched.tracker.workspace.isolation import Isolation

_PILOT_GRACE_S = 2.0
_SAMPLE_S = 1.0
_BRIEF_SAMPLE_S = 0.1  # for pilots, and the first second of any run
_PAUSING_POLL_S = 0.05
_STRAY_IDLE_S = 10.0
_STRAY_BUSY_CPU_S = 0.1


class Spending:
    def __init__(self, budgets: list[Budget]) -> None:
        self._budgets = budgets
        self._spent = [0.0] * len(budgets)
        self._energy_j = 0.0

    def add(self, sample: Sample) -> None:
        joules, self._energy_j = sample.energy_j - self._energy_j, sample.energy_j
        for index, budget in enumerate(self._budgets):
            slot = bisect_right(budget.changes_at, sample.time)
            self._spent[index] += joules * budget.per_joule[slot]

    def exhausted(self) -> Budget | None:
        pairs = zip(self._budgets, self._spent, strict=True)
        return next((budget for budget, spent in pairs if spent >= budget.limit), None)


def _start_job(
    run: RunDir, spec: RunSpec, cleanup: ExitStack, notes: list[str], passed: list[int]
) -> "tuple[subprocess.Popen[bytes], PilotWatch | None, Isolation | None, Launch]":
    launch = Launch.load(Path(spec.launch_file))
    if not launch:
        raise EcoschedError("its saved environment is gone")
    if spec.snapshot:
        from ecosched.tracker.workspace import working_copy

        launch = working_copy.begin(launch, spec, run.path, cleanup, notes)
    if not os.path.isdir(launch.directory):
        raise EcoschedError(f"its working directory, {launch.directory}, is gone")
    os.umask(launch.umask)
    launch.widen_own_reach()
    with suppress(OSError):
        notes += launch.warnings(Reach.of(os.getpid()))
    kept = stdin_beside(Path(spec.launch_file))
    stdin = cleanup.enter_context(kept.open("rb")) if launch.has_stdin else None
    extra = {processes.RUN_MARKER: str(run.path)}
    if spec.job_id:
        extra["ECOSCHED_JOB_ID"] = str(spec.job_id)
    if spec.visible_gpus is not None:
        uuids = list(filter(None, spec.visible_gpus.split(",")))
        extra |= gpu_view.showing(uuids, launch.environment)
    isolation = watch = None
    if spec.pilot:  # imported here, since a full run's supervisor must stay small
        from ecosched.tracker.workspace.isolation import Isolation

        watch = PilotWatch(run, spec.progress, spec.pilot.limit_s, launch)
        view = isolation = Isolation(launch, spec.pilot)
        cleanup.callback(lambda: notes.extend(view.close()))
        isolation.open([str(atomic.make_private_dir(run.hook_folder))])
        launch, extra = isolation.launch, extra | pilot.ENVIRONMENT
        output = errors = watch.job_output
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        output = errors = atomic.private_opener(str(run.output), flags)
        if spec.foreground:
            errors = atomic.private_opener(str(run.errors), flags)
    if spec.node and spec.pilot:  # batch scripts go back to it, and a pilot's must stay in its copy
        extra["SLURM_SUBMIT_DIR"] = launch.directory
    environment = {"PYTHONUNBUFFERED": "1"} | launch.environment | extra
    environment = mlflow_notes.prepare(run, spec, environment)
    if spec.progress.hook:
        environment = HookFolder(run.hook_folder).install(environment)

    def prepare() -> None:
        # The child names itself before exec, so no crash can leave a job unaccounted for.
        atomic.write_json(run.process_file, asdict(Identity.of(os.getpid())), durable=False)
        try:
            if isolation:
                isolation.enter()
        except OSError as error:
            os.write(2, f"ecosched could not isolate the pilot: {error}\n".encode())
            os._exit(126)
        launch.apply()

    processes.keep_orphans()
    job = subprocess.Popen(
        launch.argv,
        cwd=launch.directory,
        env=environment,
        stdin=stdin,
        stdout=output,
        stderr=errors,
        start_new_session=True,
        preexec_fn=prepare,
        pass_fds=passed,
    )
    for descriptor in passed:  # a pipe's other end must feel it when the job closes this one
        os.close(descriptor)
    return job, watch, isolation, replace(launch, environment=environment)


class Supervisor:
    def __init__(self, run: RunDir, passed: Sequence[int] = ()) -> None:
        """`passed` are descriptors that the job is to inherit."""
        self._run, self._passed = run, list(passed)
        self._spec = run.spec()
        os.chdir(run.path)  # which tells where it is, should the state folder be moved
        self._hold = Hold(run)
        self._tree = ProcessTree()
        self._recorder = Recorder(run, self._spec, self._tree)
        self._spending = Spending(self._spec.budgets)
        self._progress: RunWatch | None = None
        self._pilot: PilotWatch | None = None
        self._isolation: Isolation | None = None
        self._job: subprocess.Popen[bytes] | None = None
        self._adopted: Identity | None = None
        self._stopping: Ending | None = None
        self._detail = ""
        self._obeyed: StopRequest | None = None
        self._checkpoint: Checkpoint | None = None
        self._kill_at_s = math.inf
        self._notes: list[str] = []
        self._wake, wake_writer = os.pipe()
        os.set_blocking(wake_writer, False)
        signal.set_wakeup_fd(wake_writer, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, lambda *_: None)
        with suppress(OSError):
            atomic.write_json(run.supervisor_file, asdict(Identity.of(os.getpid())), durable=False)

    def supervise(self, has_claim: bool = False) -> RunResult:
        snapshot_folder = None if self._spec.pilot else self._spec.snapshot
        if snapshot_folder:  # imported now: ecosched may be upgraded while the job runs
            from ecosched.tracker.workspace import working_copy
        jobs_folder, starts = str(self._run.path.parents[1]), has_claim or self._run.claim()
        result = self._start_and_watch() if starts else self._adopt_and_watch()
        self._hold.release()
        mlflow_notes.gather(self._run)
        if snapshot_folder:
            moved = snapshot_folder.replace(jobs_folder, str(self._run.path.parents[1]), 1)
            self._notes += working_copy.bring_back(moved, self._run.path)
        if self._checkpoint:
            result = self._checkpoint.conclude(result)
            self._notes += self._checkpoint.notes()
        return replace(result, detail=self._detail or result.detail, notes=self._notes)

    def _start_and_watch(self) -> RunResult:
        if self._run.stop_request():
            return RunResult("cancelled", time.time())
        with ExitStack() as cleanup:
            try:
                started = _start_job(self._run, self._spec, cleanup, self._notes, self._passed)
            except (OSError, subprocess.SubprocessError, EcoschedError) as error:
                return RunResult("not_started", time.time(), detail=self._explain(error))
            self._job, self._pilot, self._isolation, launch = started
            self._hold.name_process(self._job.pid)
            finished_at = self._watch(Sample(time.time(), 0, 0, 0, 0, 0))
            gpu_use = gpu_view.use_of(launch, self._run.meter_state(), self._run.hook_folder)
        status = self._job.returncode
        exit_code = 128 - status if status < 0 else status
        detail = (
            f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else ""
        )
        failed, wanted_all = status and not self._stopping, gpu_use and gpu_use.used == gpu_use.seen
        if (withheld := self._spec.gpus_withheld) and (failed or wanted_all):
            self._notes.append(
                f"Its {'pilot' if self._pilot else 'run'} saw {withheld} fewer of the GPUs than "
                "you did, as they were taken. `--gpus N` makes a job wait until it can have N."
            )
        return RunResult(self._stopping or "exited", finished_at, exit_code, detail, [], gpu_use)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, OSError) and error.filename:
            return f"{error.strerror}: {error.filename}"
        return str(error).replace("\n", " ")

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
            self._recorder.note(
                f"The supervisor was replaced; {units.duration(gap_s)} went unmetered."
            )
            if self._spec.pilot:  # its output went with the supervisor that read it
                self._stop("lost", signal.SIGKILL, 0)
            for sample in self._run.samples() if self._spec.budgets else ():
                self._spending.add(sample)
            paused_s = last.paused_s + gap_s * self._run.paused_file.exists()
            first = last._replace(time=now, elapsed_s=last.elapsed_s + gap_s, paused_s=paused_s)
            finished_at = self._watch(first)
        if self._spec.pilot:
            from ecosched.tracker.workspace import isolation

            isolation.discard(self._spec.pilot)
        return RunResult(self._stopping or "lost", finished_at)

    def _watch(self, first: Sample) -> float:
        """Meter the job until none of it is left, and return when that was."""
        recorder = self._recorder
        recorder.start(first, from_birth=bool(self._job and not self._pilot))
        began_s = sampled_s = busy_s = time.monotonic()
        busy_cpu_s = 0.0
        pauser = Pauser(self._run, self._tree, recorder.note)
        if not self._spec.pilot:
            self._progress = RunWatch(self._run, self._spec.progress, from_start=bool(self._job))
        while True:
            brief = self._pilot or self._stopping or sampled_s - began_s < _SAMPLE_S
            due_s = sampled_s + (_BRIEF_SAMPLE_S if brief else _SAMPLE_S)
            self._wait(_PAUSING_POLL_S if pauser.asking else due_s - time.monotonic(), began_s)
            self._follow_folder()
            now_s = time.monotonic()
            leader_alive = self._leader_alive()
            over = not leader_alive and self._nothing_is_left()
            if over or now_s >= due_s:
                sampled_s = now_s
                self._consider(recorder.sample(pauser.frozen, final=over), over)
            if over:
                self._run.paused_file.unlink(missing_ok=True)
                while self._pilot and self._pilot.read(None):
                    pass
                return recorder.last.time
            working = recorder.last.cpu_s - busy_cpu_s > _STRAY_BUSY_CPU_S
            if leader_alive or working or pauser.frozen:
                busy_s, busy_cpu_s = now_s, recorder.last.cpu_s
            self._enforce(stray_idle_s=now_s - busy_s)
            with suppress(OSError):  # on a full disk it runs on rather than freeze unrecorded
                self._follow_pause_request(pauser, now_s)

    def _follow_folder(self) -> None:
        with suppress(OSError):
            if not self._run.path.exists():
                self._run.move_to(Path.cwd())

    def _consider(self, sample: Sample, over: bool) -> None:
        self._spending.add(sample)
        if self._isolation and not self._detail and (trouble := self._isolation.trouble()):
            self._detail = trouble
            self._stop("exited", signal.SIGKILL, 0)
        living, enough = self._recorder.pids, False
        try:
            if self._progress:
                succeeded = bool(self._job and self._job.returncode == 0 and not self._stopping)
                self._progress.update(sample, living, succeeded if over else None)
            elif self._pilot and not self._stopping:
                enough = self._pilot.has_seen_enough(sample, living)
        except OSError:
            return
        except Exception as error:
            self._recorder.note(f"Its progress could not be read ({type(error).__name__}).")
            self._progress, enough = None, bool(self._pilot)
        if enough and not over:
            self._stop("piloted", signal.SIGTERM, _PILOT_GRACE_S)

    def _follow_pause_request(self, pauser: Pauser, now_s: float) -> None:
        wanted = not self._stopping and not self._spec.pilot and self._run.is_pause_wanted()
        # A sample at each change keeps paused and working time apart.
        if wanted and not pauser.frozen:
            if pauser.may_freeze(now_s, self._recorder.last.active_s):
                self._consider(self._recorder.sample(paused=False), over=False)
                pauser.freeze()
        elif not wanted and (pauser.frozen or pauser.asking):
            self._consider(self._recorder.sample(pauser.frozen), over=False)
            pauser.release()

    def _wait(self, timeout_s: float, began_s: float) -> None:
        sources = [self._wake, *([self._pilot.source] if self._pilot else [])]
        ready, _, _ = select.select(sources, [], [], max(timeout_s, 0))
        if self._wake in ready:
            os.read(self._wake, 4096)
        if self._pilot and self._pilot.source in ready:
            self._pilot.read(None if self._stopping else time.monotonic() - began_s)

    def _enforce(self, stray_idle_s: float) -> None:
        requested = self._run.stop_request()
        failed = bool(self._job and self._job.returncode)
        grace_s = _PILOT_GRACE_S if self._spec.pilot else GRACE_S
        if requested and requested.handlers_only and not self._stopping:
            self._checkpoint = self._checkpoint or Checkpoint(self._run, self._tree, requested)
            if self._checkpoint.advance():
                self._stop("cancelled", signal.SIGKILL, 0)
        if requested and not requested.handlers_only and requested != self._obeyed:
            self._obeyed = requested
            grace_s = grace_s if self._spec.pilot else requested.grace_s
            self._stop("cancelled", requested.signal_number, grace_s)
        elif not self._stopping and (budget := self._spending.exhausted()):
            self._detail = budget.description
            self._stop("over_budget", signal.SIGTERM, grace_s)
        elif self._checkpoint and self._checkpoint.is_saving:
            pass
        elif not self._stopping and (stray_idle_s > _STRAY_IDLE_S or (self._pilot and failed)):
            # Background work may carry on after its launcher, but not hold the slot while idle.
            self._notes.append("Processes that the job left behind were stopped.")
            self._stop("exited" if self._job else "lost", signal.SIGTERM, grace_s)
        if time.monotonic() >= self._kill_at_s:
            self._tree.signal(signal.SIGKILL)

    def _stop(self, ending: Ending, signal_number: int, grace_s: float) -> None:
        if ending == "piloted" and self._job and self._job.returncode:
            ending = "exited"
        if self._stopping != "over_budget":
            self._stopping = ending
        if self._isolation:
            self._isolation.note_unfinished(self._tree.alive())
        self._tree.signal(signal_number)
        self._tree.signal(signal.SIGCONT)  # a stopped process ignores all else
        self._kill_at_s = min(self._kill_at_s, time.monotonic() + grace_s)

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


def main(path: str, lock: str) -> None:
    os.set_inheritable(int(lock), False)
    run = RunDir(Path(path))
    if not run.result():
        keep_result(run, Supervisor(run, workers.inheritable_descriptors()).supervise())


def keep_result(run: RunDir, result: RunResult) -> None:
    while run.path.exists():
        try:
            return run.write_result(result)
        except OSError:  # a full disk; this process alone knows the exit code
            time.sleep(5)
