"""The queue's tables, and all writing to them. SQLModel is slow to load, so readers never do."""

import sqlite3
from typing import Any

from sqlalchemy import StaticPool, Text, bindparam
from sqlmodel import Field, SQLModel, col, create_engine, delete, insert, update

Row = dict[str, Any]


class JobRow(SQLModel, table=True):
    """A column for what queries select by. The last four are JSON."""

    __tablename__ = "job"

    id: int | None = Field(default=None, primary_key=True)
    key: str = Field(unique=True)
    revision: int
    kind: str = Field(index=True)
    state: str = Field(index=True)
    outcome: str | None
    fingerprint: str | None = Field(index=True)
    schedule_id: int | None = Field(index=True)
    finished_at: float | None
    spec: str
    captured: str
    source: str
    rest: str


class Event(SQLModel, table=True):
    id: int | None = Field(default=None, primary_key=True)
    job_id: int = Field(foreign_key="job.id", index=True)
    at: float
    text: str = Field(sa_type=Text)  # JSON, which can hold bytes that are not UTF-8


class Setting(SQLModel, table=True):
    name: str = Field(primary_key=True)
    value: str


# Building a statement takes longer than running it.
_ADD_JOB, _ADD_EVENT = insert(JobRow), insert(Event)
_UPDATE_UNCHANGED = update(JobRow).where(
    col(JobRow.key) == bindparam("old_key"), col(JobRow.revision) == bindparam("old_revision")
)


class Writer:
    """Transactions are the caller's, on the connection that it reads through too."""

    def __init__(self, database: sqlite3.Connection) -> None:
        engine = create_engine(
            "sqlite://", creator=lambda: database, poolclass=StaticPool, pool_reset_on_return=None
        )
        self._connection = engine.connect()

    def create_tables(self, jobs: list[Row] | None = None) -> None:
        """With `jobs`, their table is made anew, in the present shape."""
        if jobs is not None:
            SQLModel.metadata.tables["job"].drop(self._connection)
        ours = [SQLModel.metadata.tables[name] for name in ("job", "event", "setting")]
        SQLModel.metadata.create_all(self._connection, ours)
        if jobs:
            self._connection.execute(insert(JobRow), jobs)

    def add_job(self, row: Row) -> None:
        self._connection.execute(_ADD_JOB, row)

    def update_job(self, row: Row, key: str, revision: int) -> bool:
        expected = {"old_key": key, "old_revision": revision}
        return self._connection.execute(_UPDATE_UNCHANGED, row | expected).rowcount == 1

    def remove_job(self, job_id: int, key: str) -> None:
        if self._connection.execute(delete(JobRow).where(col(JobRow.key) == key)).rowcount:
            self._connection.execute(delete(Event).where(col(Event.job_id) == job_id))

    def add_event(self, job_id: int, at: float, text: str) -> None:
        self._connection.execute(_ADD_EVENT, {"job_id": job_id, "at": at, "text": text})

    def put_setting(self, name: str, value: str) -> None:
        statement = insert(Setting).prefix_with("OR REPLACE")
        self._connection.execute(statement, {"name": name, "value": value})
