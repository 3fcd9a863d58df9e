"""What a job's row holds about sites. A field added later needs a default."""

from dataclasses import dataclass, field

from ecosched.data.grid import Source
from ecosched.scheduler.records import Estimate

LOCAL = "local"
# Fixed-line networks in 2015: Aslan, Mayers, Koomey and France, J. Ind. Ecol. 22(4), 2018.
TRANSFER_KWH_PER_GB = 0.06


@dataclass(frozen=True)
class Option:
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
    options: list[Option]  # savings are counted against the first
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

    def option(self, site: str) -> Option:
        return next(option for option in self.options if option.site == site)

    @property
    def open_options(self) -> list[Option]:
        return [o for o in self.options if self.only is None or o.site in self.only]
