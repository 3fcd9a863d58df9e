"""Metering a run into its folder. A failure degrades the record, and no more.

What `srun` starts is no descendant of the supervisor on any node. So Slurm runs our prolog before
each task, which lists the task in a folder for its step and node, and starts one meter there. The
supervisor adds those folders' totals to its own.
"""

import os
import signal
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from ecosched.system import atomic
from ecosched.tracker.meters import nvidia
from ecosched.tracker.meters.charges import METHODS_BEST_FIRST
from ecosched.tracker.meters.combined import Meters
from ecosched.tracker.processes import ProcessTree
from ecosched.tracker.records import MeterState, RunResult, RunSpec, Sample
from ecosched.tracker.run.folder import RunDir

_TASKS = "tasks"
_SAMPLE_S, _BRIEF_SAMPLE_S, _BRIEF_FOR_S = 1.0, 0.2, 60.0
_LAST_WORD_S = 3.0
_TOTALS = ("cpu_s", "cpu_j", "gpu_j", "ram_j")


class Steps:
    def __init__(self, run: RunDir, own_node: str) -> None:
        self._folder, self._own_node = run.steps_folder, own_node
        self._samples: dict[str, Sample] = {}
        self._states: dict[str, MeterState] = {}
        self._ended: set[str] = set()
        self._own_j = 0.0
        self._notes: list[str] = []

    def _read(self) -> list[str]:
        """Returns the steps that are still being metered."""
        names = [name for name in os.listdir(self._folder) if name not in self._ended]
        for name in names:
            step = RunDir(self._folder / name)
            if step.result():
                self._ended.add(name)
            if recent := list(step.samples(last_bytes=1024)):
                self._samples[name], self._states[name] = recent[-1], step.meter_state()
        return [name for name in names if name not in self._ended]

    def added_to(self, own: Sample, final: bool) -> Sample:
        give_up_at = time.monotonic() + _LAST_WORD_S
        while self._read() and final and time.monotonic() < give_up_at:
            time.sleep(0.1)
        self._own_j = own.energy_j
        if final:
            self._note_gaps()
        samples = [own, *self._samples.values()]
        return own._replace(**{n: sum(getattr(s, n) for s in samples) for n in _TOTALS})

    def _note_gaps(self) -> None:
        if silent := sorted(set(os.listdir(self._folder)) - self._samples.keys()):
            self._notes.append(f"{len(silent)} of srun's steps left no readings: {silent[0]}.")
        allocated, metered = int(os.environ.get("SLURM_JOB_NUM_NODES", 1)), len(self._by_node())
        if metered < allocated:
            self._notes.append(
                f"Its energy covers only {metered} of its {allocated} nodes. On the others, only "
                "what srun starts can be metered."
            )

    def _by_node(self) -> dict[str, float]:
        energy_j = {self._own_node: self._own_j}
        for name, sample in self._samples.items():
            node = name.rpartition(".")[0]
            energy_j[node] = energy_j.get(node, 0.0) + sample.energy_j
        return energy_j

    def merged_with(self, own: MeterState) -> MeterState:
        """A sum is no surer than its least sure part. Peaks and GPUs are one node's."""
        states = [own, *self._states.values()]
        methods, details = {}, {}
        for part in {part for state in states for part in state.methods}:
            used = [state for state in states if part in state.methods]
            methods[part] = max((s.methods[part] for s in used), key=METHODS_BEST_FIRST.index)
            sources = (text for s in used for text in s.details.get(part, "").split("; "))
            details[part] = "; ".join(dict.fromkeys(sources))
        return replace(
            own,
            methods=methods,
            details=details,
            gpus_used=max(state.gpus_used for state in states),
            notes=list(dict.fromkeys([*(n for s in states for n in s.notes), *self._notes])),
            peak_memory_bytes=max(s.peak_memory_bytes or 0 for s in states) or None,
            peak_gpu_memory_bytes=max(s.peak_gpu_memory_bytes or 0 for s in states) or None,
            node_energy_j=self._by_node(),
        )


class Recorder:
    def __init__(self, run: RunDir, spec: RunSpec, tree: ProcessTree) -> None:
        self._run, self._tree = run, tree
        self._meters = Meters(spec.gpus, spec.gpus_reserved, all_gpus=spec.watches_all_gpus)
        self._published = MeterState()
        self._steps = Steps(run, spec.node) if spec.node else None
        self.note = self._meters.note
        self.pids: set[int] = set()

    @property
    def methods(self) -> dict[str, str]:
        return self._meters.state().methods

    def start(self, first: Sample, from_birth: bool) -> None:
        """With `from_birth`, what the tree has used before this reading counts too."""
        usage = self._tree.usage()
        usage = replace(usage, cpu_s=0.0) if from_birth else usage
        self._keep(self._meters.start(usage, first, self._run.meter_state()))

    def sample(self, paused: bool = False, final: bool = False) -> Sample:
        """`paused` tells of the time since the sample before."""
        try:
            usage = self._tree.usage()
            sample, self.pids = self._meters.sample(usage), usage.pids
            if self._steps:
                sample = self._steps.added_to(sample, final)
        except Exception as error:
            self.note(f"A meter failed ({type(error).__name__}); the record has gaps.")
            sample = self.last._replace(time=time.time())
        span_s = sample.elapsed_s - self.last.elapsed_s
        self._keep(sample._replace(paused_s=self.last.paused_s + span_s * paused))
        return self.last

    def _keep(self, sample: Sample) -> None:
        self.last = sample
        # Totals are cumulative, so a write lost to a full disk costs only detail.
        with suppress(OSError):
            self._run.append_sample(sample)
            state = self._meters.state()
            if self._steps:
                state = self._steps.merged_with(state)
            if state != self._published:
                atomic.write_json(self._run.meters_file, asdict(state), durable=False)
                self._published = state


def meter_step(path: str) -> None:
    """Meter one step's tasks on this node, until they have all ended."""
    import psutil

    # Signals for the step reach us too, and we must outlast it.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    step, known = RunDir(Path(path)), set[str]()
    spec = RunDir(step.path.parents[1]).spec()
    charged_already = spec.gpus_reserved and step.path.stem == spec.node
    gpus = [] if charged_already else [gpu.uuid for gpu in nvidia.list_gpus()]
    tasks_file = step.path / _TASKS
    tree = ProcessTree(int(tasks_file.read_text().split()[0]))
    recorder = Recorder(step, RunSpec("", gpus, watches_all_gpus=False), tree)
    recorder.start(Sample(time.time(), 0, 0, 0, 0, 0), from_birth=True)
    while True:
        young = recorder.last.elapsed_s < _BRIEF_FOR_S
        for pid in set(tasks_file.read_text().split()) - known if young else ():
            known.add(pid)
            with suppress(psutil.Error, ValueError):
                tree.adopt([psutil.Process(int(pid))])
        recorder.sample()
        if not tree.alive():
            return step.write_result(RunResult("exited", time.time()))
        time.sleep(_BRIEF_SAMPLE_S if young else _SAMPLE_S)
