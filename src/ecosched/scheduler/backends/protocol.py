"""What runs on a site. It needs the standard library, psutil and the tracker, and no network."""

from dataclasses import dataclass, field

PROTOCOL = 1
REPLY_MARK = b"ecosched-reply:"  # a login script may print before us


@dataclass(frozen=True)
class Order:
    command: list[str]
    directory: str  # the submitter's
    project: str | None  # the copy of it on the site; None where the site sees the original
    environment: dict[str, str] = field(default_factory=dict)
    setup: str | None = None
    cpus: int | None = 1  # None, for a pilot, takes all that are free; as for GPUs
    gpus: int | None = 0
    hides_gpus: bool = False  # even where it gets none
    site_cpus: int | None = None
    site_gpus: int | None = None
    script: bool = False  # the command is a batch script
    uses_srun: bool = False
    directives: list[str] = field(default_factory=list)  # #SBATCH lines; the later wins
    sbatch_options: list[str] = field(default_factory=list)  # these beat the lines
