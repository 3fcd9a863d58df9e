"""What is said of a sweep as a whole."""

from collections import Counter
from collections.abc import Callable, Sequence

from ecosched.formats import units
from ecosched.formats.times import clock
from ecosched.formats.units import counted
from ecosched.reports.figures.view import JobView, known_sum, status_of
from ecosched.reports.sections.labels import id_ranges, labels, params_text
from ecosched.reports.sections.wording import UNKNOWN, Section, Table, bound, shown
from ecosched.scheduler.jobs.job import Job, Outcome

_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "duration_s": ("Time", units.duration),
    "energy_kwh": ("Energy", units.energy),
    "co2_g": ("CO2", units.mass),
}


def name_of(jobs: Sequence[Job]) -> str:
    return jobs[0].name + " ..." * any(job.name != jobs[0].name for job in jobs)


def states_of(jobs: Sequence[Job]) -> str:
    return ", ".join(f"{n:,} {state}" for state, n in Counter(map(status_of, jobs)).most_common())


def title(jobs: Sequence[Job]) -> str:
    ids = id_ranges(job.id for job in jobs)
    return f"Sweep {jobs[0].sweep_id}, {name_of(jobs)}: {counted(len(jobs), 'point')}, ids {ids}"


def plan(jobs: Sequence[Job], most_listed: int) -> list[Section]:
    """Of a sweep that has just been queued. Ranges are added end to end: their errors are alike."""
    rows = [
        [
            str(job.id),
            params_text(job),
            clock(job.planned_start, "%a %H:%M") if job.planned_start else status_of(job),
            bound(job.estimate) + units.duration(job.estimate.duration_s)
            if job.estimate
            else UNKNOWN,
            bound(job.estimate) + units.mass(job.expected.co2_g) if job.expected else UNKNOWN,
        ]
        for job in jobs[:most_listed]
    ]
    more = [f"And {len(jobs) - most_listed:,} more."] if jobs[most_listed:] else []
    listed = Table(["ID", "Point", "Start", "Duration", "CO2"], rows, 1, 3)
    estimates, facts = [job.estimate for job in jobs if job.estimate], []
    expected = [job.expected for job in jobs if job.expected]
    at_least = "at least " * any(each.at_least for each in estimates)
    for label, as_text, ranges in (
        ("Duration", units.duration, [(e.duration_s, *e.duration_range_s) for e in estimates]),
        ("Energy", units.energy, [(e.energy_kwh, *e.energy_range_kwh) for e in estimates]),
        ("CO2", units.mass, [(each.co2_g, *each.co2_range_g) for each in expected]),
    ):
        if ranges:
            likely, low, high = (as_text(sum(column)) for column in zip(*ranges, strict=True))
            span = f" ({low} to {high})" * (low != high and not at_least)
            facts.append((label, f"{at_least}{likely}{span}"))
    if estimates:
        by_others = (job.estimate for job in jobs if job.estimate and not job.pilot)
        facts.append(("Basis", next(by_others, estimates[0]).basis))
    if unplanned := next((job for job in jobs if not (job.plan or job.outcome)), None):
        facts.append(("Why", f"Job {unplanned.id} has no plan yet. {unplanned.reason}"))
    if pilots := [job.pilot for job in jobs if job.pilot]:
        kwh = sum(each.energy_kwh for each in pilots)
        facts.append(("Pilots", f"{len(pilots)}, which used {units.energy(kwh)}"))
    if plans := [job.plan for job in jobs if job.plan]:
        facts.append(("Start", clock(min(each.segments[0][0] for each in plans))))
        facts.append(("End", clock(max(each.segments[-1][1] for each in plans))))
    return [
        Section("points", "", listed, remarks=more),
        Section("plan", "In all" * bool(facts), facts=facts),
    ]


def is_one(views: Sequence[JobView]) -> bool:
    return len({view.job.sweep_id for view in views}) == 1 and bool(views[0].job.sweep_id)


def folded(views: Sequence[JobView], most_apart: int = 0) -> list[list[JobView]]:
    """Each sweep's points together, but for those of a small sweep that is all there is."""
    is_open = len(views) <= most_apart and is_one(views)
    groups: dict[object, list[JobView]] = {}
    for view in views:
        groups.setdefault((not is_open and view.job.sweep_id) or view.job.key, []).append(view)
    return list(groups.values())


def folded_labels(groups: Sequence[Sequence[JobView]]) -> list[str]:
    """Each begins with an id."""
    named = labels([group[0].job for group in groups])
    return [
        f"Sweep {first.sweep_id}: {name_of(jobs)}, {counted(len(jobs), 'point')}"
        if jobs[1:]
        else f"Job {first.id}: {named[first.key]}"
        for jobs in ([view.job for view in group] for group in groups)
        for first in jobs[:1]
    ]


def _whole(view: JobView, key: str) -> float | None:
    return known_sum(getattr(used, key) for used in (*view.job.earlier_runs, view.actual) if used)


def ranks(views: Sequence[JobView]) -> dict[str, dict[int, int]]:
    """By figure and id, from 1 for the least. A run that was cut short would win unfairly."""
    found = {}
    for key in _FIGURES:
        whole = (view for view in views if view.job.outcome == Outcome.SUCCEEDED)
        known = [(value, v.job.id) for v in whole if (value := _whole(v, key)) is not None]
        found[key] = {job_id: rank for rank, (_, job_id) in enumerate(sorted(known), 1)}
    return found


def ranking(views: Sequence[JobView], most_listed: int) -> Section:
    ranked, rows = ranks(views), []
    by_co2 = ranked["co2_g"] or ranked["energy_kwh"]
    for view in sorted(views, key=lambda view: by_co2.get(view.job.id, len(views) + 1)):
        cells = [str(view.job.id), params_text(view.job), view.status]
        for key, (_, as_text) in _FIGURES.items():
            rank = ranked[key].get(view.job.id)
            cells.append(shown(_whole(view, key), as_text) + f" #{rank}" * bool(rank))
        rows.append(cells)
    header = ["ID", "Point", "State", *(label for label, _ in _FIGURES.values())]
    remarks = [
        "#1 is the least, among the points that succeeded, with all their attempts. CO2 depends "
        "on when a point ran, so compare their energy."
    ]
    if rows[most_listed:]:
        remarks.append(f"These are the first {most_listed}; --csv lists all {len(rows):,}.")
    return Section("ranking", "Points", Table(header, rows[:most_listed], 1, 3), remarks=remarks)
