"""The queue's tables."""

import json
import secrets
from enum import StrEnum
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import Column, Dialect, Text, TypeDecorator
from sqlmodel import Field, SQLModel

from ecosched.data.sources import Source
from ecosched.scheduler.jobs.records import (
    LOCAL,
    Estimate,
    Plan,
    Prediction,
    Request,
    Share,
    Siting,
    Usage,
)


class Kind(StrEnum):
    QUEUED = "queued"
    FOREGROUND = "foreground"  # `ecosched run`
    TRACKED = "tracked"  # `ecosched.track()`, in a process that is not ours to start or stop
    ESTIMATE = "estimate"  # only holds a slot for its pilot; never listed, never run
    SCHEDULE = "schedule"  # `--cron`: never run, but each tick queues a job made from it
    IMPORTED = "imported"  # a finished run from another tracker's history; it has no folder


class State(StrEnum):
    PILOTING = "piloting"
    WAITING = "waiting"
    RUNNING = "running"
    PAUSED = "paused"
    DONE = "done"


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    OVER_BUDGET = "over_budget"
    LOST = "lost"


@cache
def _adapter(shape: Any) -> TypeAdapter[Any]:
    """Slow to build, and most commands need few of them."""
    return TypeAdapter(shape)


class _Json(TypeDecorator[Any]):
    impl = Text
    cache_ok = True

    def __init__(self, shape: Any) -> None:
        super().__init__()
        self.shape = shape

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        # The json module, unlike pydantic's, keeps arguments that are not valid UTF-8.
        return None if value is None else json.dumps(_adapter(self.shape).dump_python(value))

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else _adapter(self.shape).validate_python(json.loads(value))


def _json(shape: Any, **default: Any) -> Any:
    return Field(sa_column=Column(_Json(shape)), **default)


class Job(SQLModel, table=True):
    id: int | None = Field(default=None, primary_key=True)
    key: str = Field(default_factory=lambda: secrets.token_hex(6), unique=True)  # its folder
    revision: int = 0
    kind: Kind = Field(default=Kind.QUEUED, index=True)
    name: str = _json(str)
    request: Request = _json(Request)
    source: Source = _json(Source)
    fingerprint: str | None = Field(default=None, index=True)  # shared by jobs launched alike

    state: State = Field(index=True)
    outcome: Outcome | None = None
    exit_code: int | None = None
    cancel_requested: bool = False
    held: bool = False  # paused by hand
    forced: bool = False  # started or resumed by hand
    checkpointing: bool = False  # its run is being stopped, to be restarted later
    reason: str = _json(str, default="")  # why it is where it is
    warnings: list[str] = _json(list[str], default_factory=list)

    submitted_at: float
    queued_at: float  # submission, or the latest retry
    deadline: float | None = None
    planned_start: float | None = None
    plan: Plan | None = _json(Plan, default=None)
    next_tick: float | None = None  # of a schedule
    schedule_id: int | None = Field(default=None, index=True)  # that queued it
    started_at: float | None = None
    finished_at: float | None = None

    site: str = LOCAL  # where it is, or is planned; `source` and the request's PUE are that site's
    siting: Siting | None = _json(Siting, default=None)  # if it was submitted with --site

    cpus: int = 1
    gpus: int = 0
    memory_gb: float = 0.0
    attempt: int = 1
    run_name: str | None = None  # the latest run's folder
    slot: Share | None = _json(Share, default=None)  # held while a run is active

    estimate: Estimate | None = _json(Estimate, default=None)
    prediction: Prediction | None = _json(Prediction, default=None)
    pilot: Usage | None = _json(Usage, default=None)
    actual: Usage | None = _json(Usage, default=None)
    earlier_runs: list[Usage] = _json(list[Usage], default_factory=list)

    @property
    def longest_s(self) -> float:
        return self.estimate.duration_range_s[1] if self.estimate else 0.0

    @property
    def is_underway(self) -> bool:
        """A supervisor here or a site has its run, so only they can end it."""
        return bool(self.slot or (self.siting and self.siting.handover))

    @property
    def leeway_s(self) -> float:
        """How far off its plan it can be without that mattering."""
        return min(max(self.longest_s / 10, 5.0), 600.0)

    @property
    def expected(self) -> Prediction | None:
        """Priced where it is planned now, which may not be where it was first."""
        return (self.plan.prediction if self.plan else None) or self.prediction

    @property
    def all_warnings(self) -> list[str]:
        of_plan = self.plan.warning if self.plan and self.state != State.DONE else None
        return [*self.warnings, *filter(None, [of_plan])]

    def with_values(self, values: dict[str, Any]) -> "Job":
        """An unsaved copy with some columns changed."""
        return Job(**{name: getattr(self, name) for name in Job.model_fields} | values)


class Event(SQLModel, table=True):
    id: int | None = Field(default=None, primary_key=True)
    job_id: int | None = Field(foreign_key="job.id", index=True, nullable=False)
    at: float
    text: str = _json(str)


class Setting(SQLModel, table=True):
    name: str = Field(primary_key=True)
    value: str
