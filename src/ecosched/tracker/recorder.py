"""Metering a process tree into a run's folder. A failure degrades the record, and no more."""

import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from ecosched import atomic
from ecosched.tracker.meters import Meters
from ecosched.tracker.processes import ProcessTree
from ecosched.tracker.rundir import MeterState, RunDir, RunSpec, Sample

if TYPE_CHECKING:
    from ecosched.tracker.steps import Steps


class Recorder:
    def __init__(self, run: RunDir, spec: RunSpec, tree: ProcessTree) -> None:
        self._run, self._tree = run, tree
        self._meters = Meters(spec.gpus, spec.gpus_reserved)
        self._published = MeterState()
        self._steps: Steps | None = None
        if spec.node:
            from ecosched.tracker import steps

            self._steps = steps.Steps(run, spec.node)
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
