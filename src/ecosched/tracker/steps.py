"""Metering what `srun` starts, which is no descendant of the supervisor on any node.

Slurm runs a task prolog before each task. Ours lists the task in a folder for its step and node,
and starts one meter there. The supervisor adds those folders' totals to its own.
"""

import os
import shlex
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ecosched import atomic
from ecosched.tracker.meters import nvidia
from ecosched.tracker.meters.charges import METHODS_BEST_FIRST
from ecosched.tracker.processes import ProcessTree
from ecosched.tracker.recorder import Recorder
from ecosched.tracker.rundir import MeterState, RunDir, RunResult, RunSpec, Sample

PROLOG_VARIABLE = "SLURM_TASK_PROLOG"
_TASKS = "tasks"
_SAMPLE_S, _BRIEF_SAMPLE_S, _BRIEF_FOR_S = 1.0, 0.2, 60.0
_LAST_WORD_S = 3.0
_TOTALS = ("cpu_s", "cpu_j", "gpu_j", "ram_j")
# Slurm kills the prolog's process group, so the meter must have left it before the prolog ends.
_PROLOG = """#!/bin/sh
folder={steps}/"$SLURMD_NODENAME.$SLURM_STEP_ID"
if mkdir -p -m 700 "$folder" && echo "$SLURM_TASK_PID" >>"$folder/tasks"; then
  [ "$SLURM_LOCALID" != 0 ] ||
    setsid -w sh -c '"$@" &' sh {python} -E -P -m ecosched.tracker.steps "$folder" \\
      </dev/null >"$folder/log" 2>&1
fi
{then}
"""


def install_prolog(run: RunDir, environment: dict[str, str]) -> dict[str, str]:
    """The environment in which `srun` runs our prolog, and then the user's own."""
    theirs, path = environment.get(PROLOG_VARIABLE), run.path / "task-prolog"
    text = _PROLOG.format(
        steps=shlex.quote(str(atomic.make_private_dir(run.steps_folder))),
        python=shlex.quote(sys.executable),
        then=f"exec {shlex.quote(theirs)}" if theirs else "exit 0",
    )
    path.write_bytes(os.fsencode(text))
    path.chmod(0o700)
    return environment | {PROLOG_VARIABLE: str(path)}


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
                f"Only {metered} of its {allocated} nodes were metered. Only what srun starts "
                "on the others can be."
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


def main(path: str) -> None:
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
    recorder = Recorder(step, RunSpec("", gpus), tree)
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


if __name__ == "__main__":
    main(*sys.argv[1:])
