"""A job's energy on NVIDIA GPUs. All are watched, since a job can choose any for itself."""

import os
from collections import Counter
from pathlib import Path

from ecosched.tracker import readings
from ecosched.tracker.meters import nvidia
from ecosched.tracker.meters.charges import MODELLED, Charge, PowerRecord, Use
from ecosched.tracker.meters.nvidia import Gpu, ask

ENERGY_COUNTER, POWER_READING = "NVML energy counter", "NVML power readings"
# One is open in any CUDA program: on Linux, on WSL, on a Jetson.
_CUDA_FILES = ("/dev/nvidia-uvm", "/dev/dxg", "/dev/nvmap")
_CONTEXT_BYTES = 100_000_000  # less than any CUDA context takes
_COUNTER_PERIOD_S = 0.5  # the counter moves about ten times a second
_UTILISATION_LASTS_S = 2.0  # the driver samples processes less often than a pilot asks
_SANDBOX_PID = 1  # what gVisor lists for every process inside it


def _has_opened_cuda(pids: set[int]) -> bool:
    paths = (path for pid in pids for path in readings.open_files(pid).values())
    return any(path.endswith(_CUDA_FILES) for path in paths)


def _exists(pid: int) -> bool:
    """Whether a listed pid is that of a process here."""
    if pid == _SANDBOX_PID:
        return _has_opened_cuda({pid})
    try:
        os.getsid(pid)
    except ProcessLookupError:
        return False
    except (OSError, OverflowError):
        pass
    return pid > 0


class _Energy:
    """A whole GPU's energy: by its counter, else its power, else a model."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._handle = gpu, gpu.handle
        self._record = PowerRecord(gpu.limit_w)
        self._counter_mj: int | None = None

    def _counted_j(self, span_s: float) -> float | None:
        before_mj = self._counter_mj
        self._counter_mj = ask("nvmlDeviceGetTotalEnergyConsumption", self._handle)
        if before_mj is None or not self._counter_mj:
            return None
        joules: float = (self._counter_mj - before_mj) / 1000
        # A counter that fell was reset by a driver reload.
        if not 0 <= joules <= self._record.ceiling_w * (span_s + _COUNTER_PERIOD_S):
            return None
        if span_s > _COUNTER_PERIOD_S:
            if not joules:
                return None
            self._record.last_w = joules / span_s
        return joules

    def read(self, span_s: float) -> tuple[float, str | None]:
        if self._gpu.is_slice:  # any reading would be the whole GPU's
            return self._record.modelled(None, span_s), None
        if (joules := self._counted_j(span_s)) is not None:
            return joules, ENERGY_COUNTER
        milliwatts = ask("nvmlDeviceGetPowerUsage", self._handle) or 0
        if (joules := self._record.from_power(milliwatts / 1000, span_s)) is not None:
            return joules, POWER_READING
        return self._record.modelled(nvidia.load_of(self._gpu), span_s), None


def sensor_of(gpu: Gpu) -> str | None:
    """The best sensor that answers."""
    energy = _Energy(gpu)
    energy.read(0)
    return energy.read(0)[1]


class _Users:
    """Works out the job's part in one GPU."""

    def __init__(self, gpu: Gpu, given: bool, reserved: bool) -> None:
        self.gpu, self.given, self.reserved = gpu, given, reserved
        self.seen = False
        self.pids: set[int] = set()
        self._uuid = gpu.uuid
        self._present: Use | None = None
        earlier = nvidia.processes_on(gpu) if gpu.handle else None
        self._lists_processes, self._strangers = earlier is not None, set(earlier or ())
        self._memory_before_bytes = nvidia.used_bytes(gpu) if gpu.handle else None
        self._sampled_us, self._sampled_ago_s = 0, 0.0
        self._utilisation: Counter[int] = Counter()

    def read(self, job_pids: set[int], span_s: float, may_guess: bool) -> Use | None:
        if not self.gpu.handle:  # a slice that NVML does not list, so nothing can be known
            self.seen = True
            return Use(1)
        self._sampled_ago_s += span_s
        listed = nvidia.processes_on(self.gpu)
        running = dict(listed or {})
        # The driver lists a process for a moment after its end.
        known = job_pids | self.pids
        if not known & running.keys():  # a desktop draws on the GPU too, and is no rival
            drawing = nvidia.processes_on(self.gpu, "Graphics") or {}
            running |= {pid: size for pid, size in drawing.items() if pid in known}
        self.pids = known & running.keys()
        if self.pids:
            present: Use | None = self._split(running)
        elif listed is None and self._lists_processes:
            present = self._present  # it has stopped answering, and the job is presumably still on
        elif not (may_guess or self._present):
            present = None
        elif listed is None or (not listed and "microsoft" in os.uname().release.lower()):
            present = self._by_memory(job_pids)
        else:
            present = self._by_arrival(running, job_pids)
        self.seen |= present is not None
        # The interval in which the job left the GPU is still the job's.
        use, self._present = present or self._present, present
        if use or not self.reserved:
            return use
        if any(map(_exists, running)):
            return Use(0, f"Other processes used {self._uuid}; their energy is left out.")
        unknown = f"{self._uuid} has processes that cannot be told from the job's; all count."
        return Use(1, unknown if running else None)

    def _split(self, running: dict[int, int]) -> Use:
        memory_bytes = sum(running[pid] for pid in self.pids) or None
        if len(self.pids) == len(running):
            return Use(1, None, memory_bytes)
        samples = ask("nvmlDeviceGetProcessUtilization", self.gpu.handle, self._sampled_us) or []
        fresh: Counter[int] = Counter()
        for sample in samples:
            if sample.timeStamp > self._sampled_us and sample.smUtil <= 100:
                fresh[sample.pid] += sample.smUtil
        self._sampled_us = max([self._sampled_us, *(sample.timeStamp for sample in samples)])
        if fresh or self._sampled_ago_s > _UTILISATION_LASTS_S:
            self._utilisation, self._sampled_ago_s = fresh, 0.0
        if total := sum(self._utilisation[pid] for pid in running):
            share, basis = sum(self._utilisation[pid] for pid in self.pids) / total, "utilisation"
        else:
            share, basis = len(self.pids) / len(running), "process"
        return Use(share, f"{self._uuid} was shared; its energy is split by {basis}.", memory_bytes)

    def _by_arrival(self, running: dict[int, int], job_pids: set[int]) -> Use | None:
        """In a container the driver may give the host's pids, which mean nothing here."""
        self._strangers = {pid for pid in running if pid in self._strangers or _exists(pid)}
        arrived = running.keys() - self._strangers
        if _SANDBOX_PID in running and not _exists(_SANDBOX_PID):
            doubt = f"{self._uuid} lists all of this sandbox as one process; all of it counts."
            if arrived or self._may_be_the_jobs(job_pids):
                return Use(1 / len(running), doubt, running[_SANDBOX_PID] or None)
        if not arrived or not self._may_be_the_jobs(job_pids):
            return None
        share = len(arrived) / len(running)
        doubt = (
            f"Processes that came to {self._uuid} after the job began are taken to be the job's."
        )
        memory_bytes = sum(running[pid] for pid in arrived) or None
        return Use(share, None if self.reserved and share == 1 else doubt, memory_bytes)

    def _may_be_the_jobs(self, job_pids: set[int]) -> bool:
        return bool(self.reserved or self._present) or _has_opened_cuda(job_pids)

    def _by_memory(self, job_pids: set[int]) -> Use | None:
        """WSL lists no processes, but memory still shows the job. A Jetson shows neither."""
        if self._memory_before_bytes is None:
            doubt = f"{self._uuid} does not list its processes; the job opened CUDA, so it counts."
            return Use(1, doubt) if self.given and _has_opened_cuda(job_pids) else None
        grown_bytes = (nvidia.used_bytes(self.gpu) or 0) - self._memory_before_bytes
        if grown_bytes <= _CONTEXT_BYTES or not self._may_be_the_jobs(job_pids):
            return None
        doubt = f"{self._uuid} does not list its processes; its memory grew, so all of it counts."
        return Use(1, None if self.reserved else doubt, grown_bytes)


def is_laptop(system: Path) -> bool:
    return any(system.glob("class/power_supply/BAT*"))


class GpuMeter:
    """`uuids` are the GPUs that the job was given."""

    def __init__(self, uuids: list[str], reserved: bool, watches_all: bool = True) -> None:
        found = {gpu.uuid: gpu for gpu in nvidia.list_gpus()} if uuids or watches_all else {}
        self.missing = [uuid for uuid in uuids if uuid not in found]
        if unlisted := [uuid for uuid in self.missing if uuid.startswith(nvidia.SLICE_PREFIX)]:
            # Any GPU that lists the job is then the slice's parent, and reads far too high.
            found, self.missing = {uuid: nvidia.unlisted_slice(uuid) for uuid in unlisted}, []
        given = [found.pop(uuid) for uuid in uuids if uuid in found]
        self._users = [_Users(gpu, True, reserved) for gpu in given]
        self._users += [_Users(gpu, False, False) for gpu in found.values() if watches_all]
        self._energies = [_Energy(users.gpu) for users in self._users]
        self._looked_at: set[int] = set()
        self.settings: set[str] = set()  # CUDA_VISIBLE_DEVICES, in its processes on a GPU

    def read(self, job_pids: set[int], span_s: float) -> list[Charge]:
        uses, is_on_its_own, has_strayed = [], False, False
        for users in self._users:  # the given ones come first
            uses.append(users.read(job_pids, span_s, users.given or not is_on_its_own))
            is_on_its_own |= users.given and users.seen
            has_strayed |= users.seen and not users.given
            for variables in map(readings.environment, users.pids - self._looked_at):
                if (setting := variables.get("CUDA_VISIBLE_DEVICES")) is not None:
                    self.settings.add(setting)
            self._looked_at |= users.pids
        charges = []
        for users, energy, use in zip(self._users, self._energies, uses, strict=True):
            joules, sensor = energy.read(span_s)
            # What it was given and passed over is no part of its work.
            if use and span_s and (users.seen or not has_strayed):
                charges.append(_charge(users.gpu, use, joules, sensor))
        return charges

    def used(self) -> list[str]:
        return [users.gpu.uuid for users in self._users if users.seen]

    def notes(self) -> list[str]:
        strayed = (users.gpu.uuid for users in self._users if users.seen and not users.given)
        return [
            *[nvidia.OLD_BINDING] * bool(self._users and nvidia.has_old_binding()),
            *(f"{uuid} could not be opened, so its energy is missing." for uuid in self.missing),
            *(f"It chose {uuid} for itself, which was not reserved for it." for uuid in strayed),
        ]


def _charge(gpu: Gpu, use: Use, joules: float, sensor: str | None) -> Charge:
    charge = use.charge(gpu.uuid, gpu.name or "NVIDIA GPU", joules, sensor)
    if not gpu.is_slice:
        return charge
    note = f"A MIG slice has no sensor; it is modelled at full load, {gpu.limit_w:.0f} W."
    return charge._replace(method=MODELLED, note=note)
