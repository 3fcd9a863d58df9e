"""The queue as the live view shows it.

A look costs little however long the queue is: only jobs that have changed are read again, only
those that run are priced, and one page of rows is written.
"""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import msgspec

from ecosched.api.client import Client
from ecosched.api.handles import Job as Handle
from ecosched.data.sources import summable
from ecosched.formats import units
from ecosched.formats.times import clock
from ecosched.reports.figures.view import JobView, known_sum
from ecosched.reports.render import listings, live
from ecosched.reports.render.page import timeline
from ecosched.reports.render.page.axes import Chart
from ecosched.reports.render.page.document import Headline
from ecosched.reports.sections import many_jobs, sweeps
from ecosched.reports.sections.labels import arguments_text, params_text
from ecosched.reports.sections.wording import UNKNOWN, Section, Table, counted, roughly, shown
from ecosched.scheduler.backends.sites import Sites
from ecosched.scheduler.jobs.job import Job, Kind, State
from ecosched.scheduler.jobs.records import LOCAL
from ecosched.scheduler.planning.model import Reservation
from ecosched.web import controls

ROWS = 50
_STARTED = (State.RUNNING, State.PAUSED)
_SAMPLES, _LEAST_SAMPLES = 4000, 50  # to price all running jobs with; and each one
_RECENT_S = 12 * units.HOUR_S
_RESERVATIONS = 20


class Query(msgspec.Struct):
    search: str = ""
    show: Literal["all", "unfinished", "finished"] = "all"
    page: Annotated[int, msgspec.Meta(ge=0)] = 0
    sweep: int | None = None  # whose points are listed
    job: int | None = None  # that is open


@dataclass(frozen=True)
class Row:
    noun: str
    id: int
    ids: str
    name: str
    beneath: str
    state: str
    figures: list[str]  # start, time, power and CO2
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


class _Entry:
    """What is worked out once for each revision of a job."""

    def __init__(self, view: JobView) -> None:
        self.view = view

    @cached_property
    def words(self) -> str:
        job = self.view.job
        said = job.id, job.name, self.view.status, job.spec.project or "", job.site
        return " ".join(map(str, (*said, params_text(job), *job.spec.command))).casefold()


def _rank(view: JobView) -> tuple[int, float]:
    """What runs, what comes next, what has no time yet, and what ended last."""
    job = view.job
    if job.state == State.DONE:
        return 3, -(job.finished_at or 0)
    if job.state in _STARTED or job.has_processes:
        return 0, job.id
    start = None if job.held else job.planned_start or job.next_tick
    return (1, start) if start else (2, job.id)


def _headlines(unfinished: list[JobView], watts: dict[int, float | None]) -> list[Headline]:
    states = Counter(view.status for view in unfinished)
    running = states.pop(State.RUNNING, 0)
    started = [view for view in unfinished if view.job.state in _STARTED]
    methods = many_jobs.methods_line(started) or ""
    grams = known_sum(view.actual.co2_g for view in started if view.actual)
    waiting = [v.job for v in unfinished if v.job.state == State.WAITING]
    waiting = [job for job in waiting if job.kind == Kind.QUEUED and not job.held and job.expected]
    ahead_g = known_sum(job.expected.co2_g for job in waiting if job.expected)
    about = "at least " if any(job.estimate and job.estimate.at_least for job in waiting) else "~"
    return [
        Headline("Running", f"{running:,}", ", ".join(f"{n:,} {s}" for s, n in states.items())),
        Headline("Power now", shown(known_sum(watts.values()), live.watts_text), methods),
        Headline(
            "CO2 so far",
            shown(grams if summable(view.job.source for view in started) else None, units.mass),
            f"of {counted(len(started), 'job')} under way",
        ),
        Headline(
            "CO2 to come",
            shown(
                ahead_g if summable(job.source for job in waiting) else None,
                lambda each: about + units.mass(each),
            ),
            f"predicted for {counted(len(waiting), 'waiting job')}",
        ),
    ]


def _sites(sites: Sites, unfinished: list[JobView]) -> Section:
    jobs, rows = Counter(view.job.site for view in unfinished), []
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
        self._jobs: dict[int, Job] = {}
        self._entries: dict[int, _Entry] = {}

    def _refreshed(self) -> dict[int, _Entry]:
        session = self._client.session()
        with self._lock:
            self._jobs, known = session.store.refreshed(self._jobs), self._entries
            self._entries = {
                n: entry
                if (entry := known.get(n)) and entry.view.job is job
                else _Entry(JobView(job, job.actual, [], home=session.home))
                for n, job in self._jobs.items()
                if job.kind != Kind.ESTIMATE
            }
            return self._entries

    def _views(self, entries: dict[int, _Entry]) -> list[JobView]:
        views, home = [entry.view for entry in entries.values()], self._client.session().home
        started = [at for at, view in enumerate(views) if view.job.state in _STARTED]
        for at in started:
            most = max(_SAMPLES // len(started), _LEAST_SAMPLES)
            views[at] = JobView.of(home, views[at].job, most_samples=most)
        return views

    def _row(
        self, group: list[JobView], watts: dict[int, float | None], after: list[Job], now: float
    ) -> Row:
        view, jobs = group[0], [view.job for view in group]
        job, own = view.job, {job.id for job in jobs}
        power = shown(known_sum(watts[n] for n in own & watts.keys()), live.watts_text)
        dependents = {each.id for each in after if not own.isdisjoint(each.spec.after)}
        offered = controls.offered(jobs, dependents - own)
        if group[1:]:
            ids, name, state, start, duration, co2 = listings.sweep_row(group)
            ended = sum(each.state == State.DONE for each in jobs)
            share = ended / len(jobs) if 0 < ended < len(jobs) else None
            name, figures = sweeps.name_of(jobs), [start, duration, power, co2]
            beneath = f"sweep {job.sweep_id}, over {', '.join(job.captured.params)}"
            own_id = job.sweep_id or 0
            return Row("sweep", own_id, ids, name, beneath, state, figures, share, [], offered)
        if job.state in (State.WAITING, State.PILOTING):
            view = Handle(self._client.session, job).view()
        ids, name, state, start, duration, co2 = listings.job_row(view, job.name, now)
        if job.state in _STARTED:
            whole = roughly(job.estimate, job.expected.co2_g, units.mass) if job.expected else None
            so_far = shown(view.actual.co2_g if view.actual else None, units.mass)
            co2 = f"{so_far} of {whole}" if whole else f"{so_far} so far"
        beneath = " · ".join(
            filter(None, [job.spec.project, params_text(job) or arguments_text(job)])
        )
        share = view.prospect.share_done if view.prospect else None
        figures = [start, duration, power, co2]
        return Row("job", job.id, ids, name, beneath, state, figures, share, view.warnings, offered)

    def look(self, query: Query, now: float) -> Look:
        session, entries = self._client.session(), self._refreshed()
        views = self._views(entries)
        unfinished = [view for view in views if view.job.state != State.DONE]
        watts = {v.job.id: live.power_w(v, now) for v in unfinished if v.job.has_processes}
        others, warnings = session.backends.local.sharing.others()

        groups = _listed(views, entries, query)
        page = min(query.page, max(len(groups) - 1, 0) // ROWS)
        after = [view.job for view in unfinished if view.job.spec.after]
        rows = [self._row(group, watts, after, now) for group in groups[page * ROWS :][:ROWS]]

        recent = [v for v in views if (v.job.finished_at or now) > now - _RECENT_S]
        if query.sweep is not None:
            recent = [view for view in recent if view.job.sweep_id == query.sweep]
        sites = Sites(session.home)
        return Look(
            _headlines(unfinished, watts),
            timeline.chart(recent, now, others),
            rows,
            page,
            len(groups),
            len(views),
            query.sweep,
            list(filter(None, [_sites(sites, unfinished), _reserved(others)])),
            [LOCAL, *sites.all()],
            warnings,
        )


def _listed(views: list[JobView], entries: dict[int, _Entry], query: Query) -> list[list[JobView]]:
    """A sweep is one row, whose controls act on all of it. So a search lists its points apart."""
    words = query.search.casefold().split()
    if query.sweep is not None:
        views = [view for view in views if view.job.sweep_id == query.sweep]
    for word in words:
        views = [view for view in views if word in entries[view.job.id].words]
    is_apart = words or query.sweep is not None
    groups = [[view] for view in views] if is_apart else sweeps.folded(views)
    if query.show != "all":
        wanted = query.show == "finished"
        groups = [g for g in groups if all(v.job.state == State.DONE for v in g) == wanted]
    return sorted(groups, key=lambda group: min(map(_rank, group)))
