"""The queue as the live view shows it.

Only jobs that have changed are read again, and what rests on the rows alone is kept until one does.
So most looks only price the running jobs and write one page of rows.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

import msgspec

from ecosched.api.client import Client
from ecosched.api.handles import Job as Handle
from ecosched.data.sources import summable
from ecosched.formats import units
from ecosched.formats.times import clock
from ecosched.formats.units import counted
from ecosched.reports.figures.view import JobView, known_sum, status_of
from ecosched.reports.render import listings, live
from ecosched.reports.render.page import timeline
from ecosched.reports.render.page.axes import Chart
from ecosched.reports.render.page.document import Headline
from ecosched.reports.sections import many_jobs, sweeps
from ecosched.reports.sections.labels import arguments_text, params_text
from ecosched.reports.sections.wording import UNKNOWN, Section, Table, shown
from ecosched.scheduler.backends.sharing import Others
from ecosched.scheduler.backends.sites import Sites
from ecosched.scheduler.jobs.job import Job, Kind, State
from ecosched.scheduler.jobs.records import LOCAL
from ecosched.scheduler.planning.model import Reservation
from ecosched.system.home import Home
from ecosched.web import controls

ROWS = 50
_STARTED = (State.RUNNING, State.PAUSED)
_SAMPLES, _LEAST_SAMPLES = 4000, 50  # to price all running jobs with; and each one
_RECENT_S = 12 * units.HOUR_S
_RESERVATIONS = 20
_TIMELINE_KEPT_S_PER_JOB = 1e-3  # a long queue's is slow to make, and slow to change


class Query(msgspec.Struct):
    search: str = ""
    show: Literal["all", "unfinished", "finished"] = "all"
    page: Annotated[int, msgspec.Meta(ge=0)] = 0
    sweep: int | None = None  # whose points are listed
    job: int | None = None  # that is open


class Figures(NamedTuple):
    start: str
    time: str
    power: str
    co2: str


@dataclass(frozen=True)
class Row:
    noun: str
    id: int
    ids: str
    name: str
    beneath: str
    state: str
    figures: Figures
    share_done: float | None
    warnings: list[str]
    controls: list[controls.Control]


@dataclass(frozen=True)
class Look:
    headlines: list[Headline]
    timeline: Chart | None
    rows: list[Row]
    page: int
    row_count: int  # on all pages
    job_count: int
    sweep: int | None
    places: list[Section]
    sites: list[str]
    warnings: Sequence[str]

    @property
    def first(self) -> int:
        return self.page * ROWS


def _rank(view: JobView) -> tuple[int, float]:
    """What runs, what comes next, what has no time yet, and what ended last."""
    job = view.job
    if job.state == State.DONE:
        return 3, -(job.finished_at or 0)
    if job.state in _STARTED or job.has_processes:
        return 0, job.id
    start = None if job.held else job.planned_start or job.next_tick
    return (1, start) if start else (2, job.id)


def _words(job: Job) -> str:
    said = job.id, job.name, status_of(job), job.spec.project or "", job.site, params_text(job)
    return " ".join(map(str, (*said, *job.spec.command))).casefold()


def _total_co2(grams: Iterable[float | None], jobs: Iterable[Job], about: str = "") -> str:
    total_g = known_sum(grams) if summable(job.source for job in jobs) else None
    return shown(total_g, lambda each: about + units.mass(each))


class _Stored:
    """The queue's rows at one moment. A running job's view has no figures here."""

    def __init__(self, home: Home, jobs: dict[int, Job]) -> None:
        self.jobs = jobs
        listed = (job for job in jobs.values() if job.kind != Kind.ESTIMATE)
        self.views = [JobView(job, job.actual, [], home=home) for job in listed]
        unfinished = [view.job for view in self.views if view.job.state != State.DONE]
        self.started = [job for job in unfinished if job.state in _STARTED or job.has_processes]
        self.on_sites = Counter(job.site for job in unfinished)
        self._unfinished, self._chained = unfinished, [job for job in unfinished if job.spec.after]
        self._groups: dict[object, list[list[JobView]]] = {}
        self._sweep_rows: dict[int, Row] = {}

    @cached_property
    def counts(self) -> Headline:
        states = Counter(map(status_of, self._unfinished))
        running = f"{states.pop(State.RUNNING, 0):,}"
        return Headline("Running", running, ", ".join(f"{n:,} {s}" for s, n in states.items()))

    @cached_property
    def to_come(self) -> Headline:
        waiting = (j for j in self._unfinished if j.state == State.WAITING and not j.held)
        jobs = [job for job in waiting if job.kind == Kind.QUEUED and job.expected]
        about = "at least " if any(job.estimate and job.estimate.at_least for job in jobs) else "~"
        total = _total_co2((job.expected.co2_g for job in jobs if job.expected), jobs, about)
        return Headline("CO2 to come", total, f"predicted for {counted(len(jobs), 'waiting job')}")

    @cached_property
    def _searched(self) -> list[tuple[str, JobView]]:
        return [(_words(view.job), view) for view in self.views]

    def groups(self, query: Query) -> list[list[JobView]]:
        """A sweep is one row, whose controls act on all of it. So a search lists points apart."""
        words = query.search.casefold().split()
        if (key := (*words, query.sweep, query.show)) in self._groups:
            return self._groups[key]
        views = self.views
        if words:
            views = [view for text, view in self._searched if all(map(text.__contains__, words))]
        if query.sweep is not None:
            views = [view for view in views if view.job.sweep_id == query.sweep]
        groups = [[v] for v in views] if words or query.sweep is not None else sweeps.folded(views)
        if query.show != "all":
            wanted = query.show == "finished"
            groups = [g for g in groups if all(v.job.state == State.DONE for v in g) == wanted]
        groups.sort(key=lambda group: min(map(_rank, group)))
        return self._groups.setdefault(key, groups)

    def offered(self, jobs: list[Job]) -> list[controls.Control]:
        own = {job.id for job in jobs}
        dependents = {each.id for each in self._chained if not own.isdisjoint(each.spec.after)}
        return controls.offered(jobs, dependents - own)

    def sweep_row(self, group: list[JobView]) -> Row:
        if (sweep_id := group[0].job.sweep_id or 0) not in self._sweep_rows:
            jobs = [view.job for view in group]
            ids, _, state, start, duration, co2 = listings.sweep_row(group)
            ended = sum(job.state == State.DONE for job in jobs)
            self._sweep_rows[sweep_id] = Row(
                "sweep",
                sweep_id,
                ids,
                sweeps.name_of(jobs),
                f"sweep {sweep_id}, over {', '.join(jobs[0].captured.params)}",
                state,
                Figures(start, duration, UNKNOWN, co2),
                ended / len(jobs) if 0 < ended < len(jobs) else None,
                [],
                self.offered(jobs),
            )
        return self._sweep_rows[sweep_id]


def _job_row(view: JobView, power: str, offered: list[controls.Control], now: float) -> Row:
    job = view.job
    ids, name, state, start, duration, co2 = listings.job_row(view, job.name, now)
    if job.state in _STARTED:
        so_far = shown(view.actual.co2_g if view.actual else None, units.mass)
        co2 = f"{so_far} of {co2}" if job.expected else f"{so_far} so far"
    beneath = " · ".join(filter(None, [job.spec.project, params_text(job) or arguments_text(job)]))
    share = view.prospect.share_done if view.prospect else None
    figures = Figures(start, duration, power, co2)
    return Row("job", job.id, ids, name, beneath, state, figures, share, view.warnings, offered)


def _sites(sites: Sites, jobs: Counter[str]) -> Section:
    rows = []
    for name, site in sites.all().items():
        state = "not tried yet"
        if health := sites.health(name):
            how = f"unreachable: {health.trouble}" if health.trouble else "answered"
            state = f"{clock(health.at, '%a %d %b %H:%M')}, {how}"
        rows.append([name, site.region or UNKNOWN, state, f"{jobs[name]:,}"])
    header = ["Name", "Region", "Last contact", "Unfinished jobs"]
    return Section("sites", "Sites", Table(header, rows, 2, 3) if rows else None)


def _reserved(others: Sequence[Reservation]) -> Section:
    listed = listings.reservations_table(others[:_RESERVATIONS]) if others else None
    more = [f"And {len(others) - _RESERVATIONS:,} more."] if others[_RESERVATIONS:] else []
    return Section("others", "Other users of this machine", listed, remarks=more)


class Board:
    """Any thread may use it."""

    def __init__(self, client: Client) -> None:
        self._client, self._lock = client, threading.Lock()
        self._stored = _Stored(client.session().home, {})
        self._timelines: dict[int | None, tuple[float, Chart | None]] = {}

    def _read(self) -> _Stored:
        session = self._client.session()
        if (jobs := session.store.refreshed(self._stored.jobs)) != self._stored.jobs:
            self._stored, self._timelines = _Stored(session.home, jobs), {}
        return self._stored

    def _timeline(
        self, running: dict[int, JobView], sweep: int | None, others: Others, now: float
    ) -> Chart | None:
        made_at, chart = self._timelines.get(sweep, (0.0, None))
        if not 0 < now - made_at < len(self._stored.views) * _TIMELINE_KEPT_S_PER_JOB:
            recent = [
                running.get(view.job.id, view)
                for view in self._stored.views
                if sweep in (None, view.job.sweep_id)
                and (view.job.finished_at or now) > now - _RECENT_S
            ]
            self._timelines[sweep] = (
                now,
                (chart := timeline.chart(recent, now, others.reservations)),
            )
        return chart

    def look(self, query: Query, now: float) -> Look:
        with self._lock:
            return self._look(self._read(), query, now)

    def _look(self, stored: _Stored, query: Query, now: float) -> Look:
        session = self._client.session()
        most = max(_SAMPLES // max(len(stored.started), 1), _LEAST_SAMPLES)
        running = {j.id: JobView.of(session.home, j, most_samples=most) for j in stored.started}
        watts = [(view.job, live.power_w(view, now)) for view in running.values()]

        def power(counts: Callable[[Job], bool] = lambda job: True) -> str:
            return shown(known_sum(each for job, each in watts if counts(job)), live.watts_text)

        def row(group: list[JobView]) -> Row:
            first = group[0].job
            if group[1:]:
                kept, drawn = stored.sweep_row(group), power(lambda j: j.sweep_id == first.sweep_id)
                return replace(kept, figures=kept.figures._replace(power=drawn))
            view = running.get(first.id) or Handle(self._client.session, first).view()
            return _job_row(view, power(lambda job: job is first), stored.offered([first]), now)

        under_way = [view for view in running.values() if view.job.state in _STARTED]
        grams = (view.actual.co2_g for view in under_way if view.actual)
        so_far = _total_co2(grams, (view.job for view in under_way))
        headlines = [
            stored.counts,
            Headline("Power now", power(), many_jobs.methods_line(under_way) or ""),
            Headline("CO2 so far", so_far, f"of {counted(len(under_way), 'job')} under way"),
            stored.to_come,
        ]
        others, sites = session.backends.local.sharing.others(), Sites(session.home)
        groups = stored.groups(query)
        page = min(query.page, max(len(groups) - 1, 0) // ROWS)
        return Look(
            headlines,
            self._timeline(running, query.sweep, others, now),
            list(map(row, groups[page * ROWS : (page + 1) * ROWS])),
            page,
            len(groups),
            len(stored.views),
            query.sweep,
            list(filter(None, [_sites(sites, stored.on_sites), _reserved(others.reservations)])),
            [LOCAL, *sites.all()],
            others.warnings,
        )
