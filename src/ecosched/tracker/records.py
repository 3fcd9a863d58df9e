"""What a run's folder holds. A field added later needs a default."""

from dataclasses import dataclass, field, fields, is_dataclass
from types import UnionType
from typing import Any, Literal, NamedTuple, TypeVar, cast, get_args, get_origin

FORMAT_VERSION = 1

Ending = Literal[
    "exited", "cancelled", "piloted", "over_budget", "not_started", "lost", "evicted", "revoked"
]
"""The last two: a site's own scheduler ended it, or someone else cancelled it there."""
_Record = TypeVar("_Record")


@dataclass(frozen=True)
class PilotSpec:
    isolation: Literal["overlay", "copy"]
    scratch: str
    state_folder: str
    copy_limit_bytes: float
    limit_s: float | None = None
    confined: bool = False  # in a copy, Landlock forbids it to write anywhere else


@dataclass(frozen=True)
class ProgressSpec:
    """What the user says about the job's progress."""

    epochs: int | None = None
    steps: int | None = None
    pattern: str | None = None
    hook: bool = True


@dataclass(frozen=True)
class Budget:
    """A limit on a run's joules, each weighted by when it was used."""

    description: str
    limit: float
    per_joule: list[float]
    changes_at: list[float] = field(default_factory=list)  # between one weight and the next


@dataclass(frozen=True)
class GpuUse:
    """What a run did with the NVIDIA GPUs, by UUID, so that the next can be given the same."""

    seen: list[str]  # in the job's order: cuda:0 first
    used: list[str]
    memory_bytes: int | None = None  # on each of those, at its peak
    pinned: bool = False  # it names its GPUs itself, so no others can stand in


@dataclass(frozen=True)
class Predecessor:
    """An earlier job of a chain, whose results a snapshot must not hide."""

    started_at: float
    finished_at: float
    snapshot_key: str | None


@dataclass(frozen=True)
class RunSpec:
    launch_file: str
    gpus: list[str] = field(default_factory=list)
    gpus_reserved: bool = False  # charge them even while they idle
    visible_gpus: str | None = None  # the UUIDs that it is to see; None leaves it as submitted
    foreground: bool = False
    snapshot: str | None = None
    chain: list[Predecessor] = field(default_factory=list)
    pilot: PilotSpec | None = None
    progress: ProgressSpec = field(default_factory=ProgressSpec)
    budgets: list[Budget] = field(default_factory=list)
    node: str | None = None  # under Slurm, this one's name; `srun`'s steps are then added in
    watches_all_gpus: bool = True
    gpus_withheld: int = 0  # of those that its submitter saw, and it might have wanted
    job_id: int | None = None
    mlflow: bool = False  # note the MLflow runs that it logs to
    version: int = FORMAT_VERSION


@dataclass(frozen=True)
class MeterState:
    methods: dict[str, str] = field(default_factory=dict)
    gpus_used: int = 0
    notes: list[str] = field(default_factory=list)
    peak_memory_bytes: int | None = None
    peak_gpu_memory_bytes: int | None = None
    details: dict[str, str] = field(default_factory=dict)  # each component's sensor or model
    node_energy_j: dict[str, float] = field(default_factory=dict)  # under Slurm
    gpu_ids: list[str] = field(default_factory=list)  # those of `gpus_used`
    cuda_settings: list[str] = field(default_factory=list)  # CUDA_VISIBLE_DEVICES, as seen on them


@dataclass(frozen=True)
class RunResult:
    ending: Ending
    finished_at: float
    exit_code: int | None = None
    detail: str = ""
    notes: list[str] = field(default_factory=list)
    gpu_use: GpuUse | None = None

    @property
    def succeeded(self) -> bool:
        return (self.ending, self.exit_code) == ("exited", 0)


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

    @property
    def active_s(self) -> float:
        return self.elapsed_s - self.paused_s


class StopRequest(NamedTuple):
    signal_number: int
    grace_s: float
    handlers_only: bool


def from_stored(kind: type[_Record], stored: Any) -> _Record:
    """Typed values from JSON's, with no library: sites have none. Unknown keys are passed over."""
    origin, inner = get_origin(kind), get_args(kind)
    value = stored
    if stored is None:
        pass
    elif origin is UnionType:
        value = from_stored(inner[0], stored)
    elif origin is list:
        value = [from_stored(inner[0], item) for item in stored]
    elif origin is dict:
        value = {key: from_stored(inner[1], item) for key, item in stored.items()}
    elif is_dataclass(kind):
        known = {each.name: cast(Any, each.type) for each in fields(kind) if each.name in stored}
        value = kind(**{name: from_stored(shape, stored[name]) for name, shape in known.items()})
    return cast(_Record, value)
