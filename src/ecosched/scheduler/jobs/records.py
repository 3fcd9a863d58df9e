"""What a job's row holds about sites. A field added later needs a default."""

import math
from dataclasses import dataclass, field
from datetime import tzinfo
from zoneinfo import ZoneInfo

from ecosched.data.sources import Source
from ecosched.formats.hours import Hours
from ecosched.formats.times import local_zone
from ecosched.tracker.records import PilotSpec, ProgressSpec


@dataclass(frozen=True)
class Work:
    epochs: float | None = None
    steps: float | None = None
    total_epochs: float | None = None
    total_steps: float | None = None


@dataclass(frozen=True)
class Checkpoint:
    """How to pause a job that saves its own state: signal it, and later run it again."""

    signal_number: int
    grace_s: float
    restart_s: float | None = None


@dataclass(frozen=True)
class Recurrence:
    expression: str
    deadline: str | None = None  # as typed; it counts from each tick


@dataclass(frozen=True)
class Request:
    """What the user asked for, with None where they left it to us."""

    command: list[str]
    directory: str
    pue: float = 1.0
    min_saving_pct: float = 2.0
    deadline: float | None = None
    not_before: float | None = None
    now: bool = False
    duration_s: float | None = None
    power_w: float | None = None
    cpus: int | None = None
    gpus: int | None = None
    visible_gpus: list[str] = field(default_factory=list)
    w_per_gpu: float = 0.0
    pilot: PilotSpec | None = None
    progress: ProgressSpec = field(default_factory=ProgressSpec)
    max_co2_g: float | None = None
    max_energy_kwh: float | None = None
    snapshot: bool = False
    digests: dict[str, str] = field(default_factory=dict)  # of the job's files at submission
    snapshot_folder: str | None = None  # its schedule's, if it has none of its own
    memory_gb: float | None = None
    after: list[int] = field(default_factory=list)
    pausable: bool = False
    checkpoint: Checkpoint | None = None
    recurrence: Recurrence | None = None
    time_zone: str | None = None  # the submitter's, where it has a name
    project: str | None = None
    offline: bool = False  # submitted so, which forbids webhooks about it

    def zone(self) -> tzinfo:
        return ZoneInfo(self.time_zone) if self.time_zone else local_zone()


@dataclass(frozen=True)
class Estimate:
    """Energy here and below includes PUE."""

    duration_s: float
    duration_range_s: tuple[float, float]
    energy_kwh: float
    energy_range_kwh: tuple[float, float]
    basis: str


@dataclass(frozen=True)
class Prediction:
    """The estimate, priced in the window first chosen. Later plans leave it as it was."""

    co2_g: float
    co2_range_g: tuple[float, float]
    run_now_co2_g: float


@dataclass(frozen=True)
class Component:
    energy_kwh: float
    method: str
    detail: str = ""  # the sensor or model


@dataclass(frozen=True)
class Usage:
    """What one run used."""

    started_at: float
    duration_s: float
    cpu_s: float
    energy_kwh: float
    components: dict[str, Component]
    co2_g: float | None
    run_now_co2_g: float | None  # the same record, moved back to the job's submission
    notes: list[str] = field(default_factory=list)
    paused_s: float = 0.0  # not in `duration_s`
    paused_energy_kwh: float = 0.0  # in `energy_kwh`
    gpus_used: int = 0
    peak_memory_bytes: int | None = None
    peak_gpu_memory_bytes: int | None = None
    work: Work | None = None


@dataclass(frozen=True)
class Plan:
    segments: list[tuple[float, float]]  # when it runs, if it takes its likely time
    reserved: list[tuple[float, float]]  # the same, and on to its longest time
    late: bool = False
    crowded: bool = False
    warning: str | None = None
    prediction: Prediction | None = None  # for this plan, if it was made before the job started


@dataclass(frozen=True)
class Share:
    cpus: int
    gpus: list[str]
    memory_gb: float = 0.0


@dataclass(frozen=True)
class Capacity:
    cpus: int
    gpus: list[str]
    memory_gb: float = math.inf
    hours: Hours | None = None


LOCAL = "local"
# Fixed-line networks in 2015: Aslan, Mayers, Koomey and France, J. Ind. Ecol. 22(4), 2018.
TRANSFER_KWH_PER_GB = 0.06


@dataclass(frozen=True)
class Offer:
    """A site that the job may run on."""

    site: str
    source: Source
    pue: float
    send_bytes: int = 0  # still to be sent
    send_co2_g: float = 0.0
    estimate: Estimate | None = None  # its own, under --pilot-each
    piloted: bool = False
    # As of the latest comparison:
    start: float | None = None
    co2_g: float | None = None
    late: bool = False
    unreachable: bool = False


@dataclass(frozen=True)
class Handover:
    """A run that the job's site holds. Until that site gives it up, no other may have one."""

    name: str
    files_as_of: float
    told: float | None = None  # the start that the site has confirmed


@dataclass(frozen=True)
class Transfer:
    size_bytes: int = 0
    co2_g: float = 0.0

    @property
    def energy_kwh(self) -> float:
        return self.size_bytes / 1e9 * TRANSFER_KWH_PER_GB


@dataclass(frozen=True)
class Siting:
    options: list[Offer]  # savings are counted against the first
    exported: list[str] = field(default_factory=list)  # names of environment variables
    nodes: int | None = None
    slurm_options: list[str] = field(default_factory=list)
    directives: list[str] = field(default_factory=list)  # of a batch script
    pilot_each: bool = False
    only: list[str] | None = None  # the options that `move` has left open
    handover: Handover | None = None
    moving_to: str | None = None
    unreachable: str | None = None  # why
    hindrance: str | None = None  # what else it waits for
    slurm_id: str | None = None
    queue_wait_s: float | None = None  # from when it was due until the site started it
    transfer: Transfer = field(default_factory=Transfer)
    node_energy_kwh: dict[str, float] = field(default_factory=dict)

    def option(self, site: str) -> Offer:
        return next(option for option in self.options if option.site == site)

    @property
    def open_options(self) -> list[Offer]:
        return [o for o in self.options if self.only is None or o.site in self.only]
