"""The queue on disk.

- A job changes only through `change`, which names the revision it expects and records why
  in the same transaction.
- The journal is SQLite's default rollback journal, since WAL does not work on NFS.
- The file appears whole or not at all, so an empty one is damage and is never overwritten.
"""

import os
import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import Engine, NullPool, text
from sqlalchemy.exc import DBAPIError
from sqlmodel import Session, SQLModel, col, create_engine, delete, or_, select, update

from ecosched.errors import EcoschedError, InputError
from ecosched.scheduler.jobs.job import Event, Job, Kind, Outcome, Setting, State
from ecosched.system import atomic

FORMAT_VERSION = 1
_BUSY_TIMEOUT_S = 30
_MOST_KEYS = 500  # in one query
_UNFINISHED = [state for state in State if state != State.DONE]


class StoreError(EcoschedError):
    pass


def _engine(path: Path) -> Engine:
    def connect() -> sqlite3.Connection:
        address = f"{path.as_uri()}?mode=rw"
        return sqlite3.connect(address, _BUSY_TIMEOUT_S, isolation_level=None, uri=True)

    return create_engine("sqlite://", creator=connect, poolclass=NullPool)


class Store:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._open: Session | None = None
        self._live: dict[tuple[str, int], Job] = {}  # by key and revision
        self.state_changes: list[tuple[Job, Job]] = []  # before and after; the queue takes them
        if not path.exists():
            self._create()
        self._engine = _engine(path)
        with self._session() as session:
            version = session.connection().execute(text("PRAGMA user_version")).scalar_one()
        if version > FORMAT_VERSION:
            raise StoreError(f"{path} was written by a newer ecosched.", "Upgrade ecosched.")
        if version < 1:
            raise self._error("it is empty, or not a queue")

    def _create(self) -> None:
        atomic.make_private_dir(self._path.parent)
        aside = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        aside.touch(mode=0o600)
        self._engine = _engine(aside)
        try:
            with self._session(write=True) as session:
                SQLModel.metadata.create_all(session.connection())
                session.connection().execute(text(f"PRAGMA user_version = {FORMAT_VERSION}"))
            with suppress(FileExistsError):  # another command got there first
                os.link(aside, self._path)
        finally:
            aside.unlink()

    def _error(self, cause: object) -> StoreError:
        return StoreError(
            f"Cannot use the queue in {self._path}: {cause}.",
            "It was left as it is. Check the disk's space and permissions; if the file is "
            "damaged, restore it or move it away to start a new queue.",
        )

    @contextmanager
    def _session(self, write: bool = False) -> Iterator[Session]:
        try:
            if session := self._open:
                yield session
                session.flush()
                session.expunge_all()
                return
            with Session(self._engine, expire_on_commit=False) as session:
                if write:
                    session.connection().execute(text("BEGIN IMMEDIATE"))
                yield session
                session.commit()
        except DBAPIError as error:
            raise self._error(error.orig) from error

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All changes made inside are stored together, or none is."""
        outer, committed = self._open, len(self.state_changes)
        try:
            with self._session(write=True) as self._open:
                try:
                    yield
                finally:
                    self._open = outer
        except BaseException:
            self._live = {}
            del self.state_changes[committed:]
            raise

    def change_counter(self) -> bytes:
        """Differs after any commit. Read from SQLite's header, so polling it is nearly free."""
        with open(self._path, "rb", buffering=0) as file:
            return file.read(28)[24:]

    def get(self, job_id: int) -> Job:
        with self._session() as session:
            job = session.get(Job, job_id) if job_id < 2**63 else None
        if job is None:
            raise InputError(f"There is no job {job_id}.", "`ecosched queue --all` lists them.")
        return job

    def live(self) -> list[Job]:
        """Every row that may still need something done."""
        needs_work = or_(col(Job.state).in_(_UNFINISHED), col(Job.kind) == Kind.ESTIMATE)
        query = select(Job.key, Job.revision).where(needs_work).order_by(col(Job.id))
        with self._session() as session:
            # Decoding a row costs far more than finding out that it has not changed.
            versions = [(key, revision) for key, revision in session.exec(query)]
            rows = {key: self._live.get((key, revision)) for key, revision in versions}
            stale = [key for key, job in rows.items() if job is None]
            if stale:
                wanted = col(Job.key).in_(stale) if len(stale) < _MOST_KEYS else needs_work
                rows |= {job.key: job for job in session.exec(select(Job).where(wanted))}
        self._live = {(job.key, job.revision): job for job in rows.values() if job}
        return list(self._live.values())

    def jobs(self, finished_too: bool) -> list[Job]:
        query = select(Job).where(Job.kind != Kind.ESTIMATE).order_by(col(Job.id))
        if not finished_too:
            query = query.where(col(Job.state).in_(_UNFINISHED))
        with self._session() as session:
            return list(session.exec(query))

    def successes(self, fingerprint: str, most: int) -> list[Job]:
        """The newest first."""
        return self._successes(Job.fingerprint == fingerprint, most)

    def successes_of_schedule(self, schedule: Job, most: int) -> list[Job]:
        return [job for job in self._successes(Job.schedule_id == schedule.id, most) if job.actual]

    def _successes(self, condition: bool, most: int) -> list[Job]:
        query = select(Job).where(condition, Job.outcome == Outcome.SUCCEEDED)
        with self._session() as session:
            return list(session.exec(query.order_by(col(Job.finished_at).desc()).limit(most)))

    def outcomes(self, job_ids: Collection[int]) -> dict[int, Outcome | None]:
        if not job_ids:
            return {}
        query = select(Job.id, Job.outcome).where(col(Job.id).in_(job_ids))
        with self._session() as session:
            return {n or 0: Outcome(ended) if ended else None for n, ended in session.exec(query)}

    def events(self, job: Job) -> list[Event]:
        query = select(Event).where(Event.job_id == job.id).order_by(col(Event.id))
        with self._session() as session:
            return list(session.exec(query))

    def add(self, job: Job, why: str) -> Job:
        with self._session(write=True) as session:
            session.add(job)
            session.flush()
            session.add(Event(job_id=job.id, at=job.submitted_at, text=why))
        return job

    def change(self, job: Job, why: str | None, **values: Any) -> Job:
        unchanged = (col(Job.key) == job.key, col(Job.revision) == job.revision)
        statement = update(Job).where(*unchanged).values(revision=job.revision + 1, **values)
        with self._session(write=True) as session:
            if session.connection().execute(statement).rowcount != 1:
                raise EcoschedError(f"Job {job.id} changed in the meantime.", "Try again.")
            if why:
                session.add(Event(job_id=job.id, at=time.time(), text=why))
            changed = session.get_one(Job, job.id)
        if changed.state != job.state:
            self.state_changes.append((job, changed))
        return changed

    def remove(self, job: Job) -> None:
        with self._session(write=True) as session:
            if session.connection().execute(delete(Job).where(col(Job.key) == job.key)).rowcount:
                session.connection().execute(delete(Event).where(col(Event.job_id) == job.id))

    def setting(self, name: str) -> str | None:
        with self._session() as session:
            setting = session.get(Setting, name)
        return setting.value if setting else None

    def set_setting(self, name: str, value: str) -> None:
        with self._session(write=True) as session:
            session.merge(Setting(name=name, value=value))

    def owner(self) -> str | None:
        return self.setting("host")

    def set_owner(self, host: str) -> None:
        self.set_setting("host", host)
