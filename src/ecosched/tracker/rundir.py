"""The run directory: the whole protocol between a supervisor and everyone else.

- `spec.json` is written before a supervisor is started.
- A live supervisor holds `lock`.
- Only the process that creates `claim` may start the job, so it starts at most once.
- `samples.csv` only grows, its figures are running totals, and a torn line is ignored.
- `result.json` is written last, and once.
"""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from ecosched import atomic, locks
from ecosched.errors import EcoschedError

FORMAT_VERSION = 1

Ending = Literal["exited", "cancelled", "piloted", "not_started", "lost"]
_Record = TypeVar("_Record")


@dataclass(frozen=True)
class PilotSpec:
    isolation: Literal["overlay", "copy"]
    scratch: str
    state_folder: str
    copy_limit_bytes: float
    limit_s: float | None = None
    epochs: int | None = None
    steps: int | None = None


@dataclass(frozen=True)
class RunSpec:
    launch_file: str
    gpus: list[str] = field(default_factory=list)
    gpus_reserved: bool = False  # charge them even while they idle
    visible_gpus: str | None = None  # for CUDA_VISIBLE_DEVICES; None leaves it alone
    foreground: bool = False
    snapshot: str | None = None
    pilot: PilotSpec | None = None
    version: int = FORMAT_VERSION


@dataclass(frozen=True)
class MeterState:
    methods: dict[str, str] = field(default_factory=dict)
    gpus_used: int = 0
    notes: list[str] = field(default_factory=list)
    peak_memory_bytes: int | None = None
    peak_gpu_memory_bytes: int | None = None
    details: dict[str, str] = field(default_factory=dict)  # each component's sensor or model


@dataclass(frozen=True)
class RunResult:
    ending: Ending
    finished_at: float
    exit_code: int | None = None
    detail: str = ""
    notes: list[str] = field(default_factory=list)


class Sample(NamedTuple):
    time: float
    elapsed_s: float  # monotonic, so it skips suspends and clock changes
    cpu_s: float
    cpu_j: float
    gpu_j: float
    ram_j: float
    paused_s: float = 0.0  # the part of `elapsed_s` that the job spent paused

    @property
    def energy_j(self) -> float:
        return self.cpu_j + self.gpu_j + self.ram_j


def from_stored(kind: type[_Record], stored: dict[str, Any]) -> _Record:
    """Keys that a later release added are passed over."""
    known = {f.name for f in fields(kind)}  # type: ignore[arg-type]
    return kind(**{key: value for key, value in stored.items() if key in known})


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.spec_file = path / "spec.json"
        self.lock = path / "lock"
        self.claim_file = path / "claim"
        self.process_file = path / "process.json"
        self.samples_file = path / "samples.csv"
        self.meters_file = path / "meters.json"
        self.progress_file = path / "progress.json"
        self.result_file = path / "result.json"
        self.stop_file = path / "stop.json"
        self.output = path / "output.log"
        self.errors = path / "errors.log"  # foreground runs alone keep stderr apart
        self.supervisor_log = path / "supervisor.log"
        self.starts_file = path / "starts"

    def write_spec(self, spec: RunSpec) -> None:
        atomic.make_private_dir(self.path)
        atomic.write_json(self.spec_file, asdict(spec))

    def spec(self) -> RunSpec:
        stored = atomic.read_json(self.spec_file)
        if not stored or stored["version"] > FORMAT_VERSION:
            raise EcoschedError(
                f"{self.spec_file} is damaged or from a newer ecosched.", "Upgrade ecosched."
            )
        pilot = stored["pilot"] and from_stored(PilotSpec, stored["pilot"])
        return from_stored(RunSpec, stored | {"pilot": pilot})

    def claim(self) -> bool:
        try:
            os.close(os.open(self.claim_file, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except FileExistsError:
            return False
        # A claim that a power cut erased would let the job start again.
        folder = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        return True

    def is_supervised(self) -> bool:
        return locks.is_locked(self.lock)

    def request_stop(self, signal_number: int) -> None:
        atomic.write_json(self.stop_file, int(signal_number), durable=False)

    def stop_signal(self) -> int | None:
        signal_number: int | None = atomic.read_json(self.stop_file)
        return signal_number

    def write_result(self, result: RunResult) -> None:
        atomic.write_json(self.result_file, asdict(result))

    def result(self) -> RunResult | None:
        stored = atomic.read_json(self.result_file)
        return from_stored(RunResult, stored) if stored else None

    def meter_state(self) -> MeterState:
        return from_stored(MeterState, atomic.read_json(self.meters_file) or {})

    def append_sample(self, sample: Sample) -> None:
        with open(self.samples_file, "a+b", opener=atomic.private_opener) as file:
            if file.tell() == 0:
                file.write(",".join(Sample._fields).encode() + b"\n")
            elif os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"torn\n")
            file.write(",".join(f"{value:.6f}" for value in sample).encode() + b"\n")

    def samples(self, last_bytes: int | None = None) -> Iterator[Sample]:
        try:
            with open(self.samples_file, "rb") as file:
                if last_bytes:
                    file.seek(max(0, os.fstat(file.fileno()).st_size - last_bytes))
                file.readline()  # the header, or the rest of a line
                for line in file:
                    try:
                        if line.endswith(b"\n"):
                            yield Sample(*map(float, line.split(b",")))
                    except (ValueError, TypeError):
                        continue
        except FileNotFoundError:
            return

    def first_sample(self) -> Sample | None:
        return next(self.samples(), None)

    def last_sample(self) -> Sample | None:
        recent = list(self.samples(last_bytes=16384))
        return recent[-1] if recent else None


def last_lines(path: Path, count: int) -> list[str]:
    """The end of a log as a terminal would show it: of a redrawn line, the last state."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 16384))
            text = file.read().decode(errors="replace")
    except FileNotFoundError:
        return []
    lines = (line.rstrip("\r").rpartition("\r")[2].rstrip() for line in text.split("\n"))
    return [line for line in lines if line][-count:]
