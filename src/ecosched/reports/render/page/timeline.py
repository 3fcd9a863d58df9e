"""The chart of jobs over the grid's intensity, for a report and for the live view."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ecosched.data.series import Span
from ecosched.errors import EcoschedError
from ecosched.formats import units
from ecosched.formats.units import counted
from ecosched.reports.figures.view import JobView
from ecosched.reports.render.page.axes import Chart, Clock, Point
from ecosched.reports.sections import sources, sweeps
from ecosched.scheduler.accounting import spans
from ecosched.scheduler.jobs.job import Kind, State
from ecosched.scheduler.planning.model import Reservation

_LANES = 16
_OTHERS = 6
_CURVES = 4
_STEPS = 500  # across the chart; a gap of less than one is not drawn
_LOOK_BACK_S = 4 * units.DAY_S
_LOOK_AHEAD_S = 2 * units.DAY_S

Group = list[JobView]
Spans = dict[str, list[Span]]


def _begins(group: Group) -> float:
    return min(
        view.actual.started_at if view.actual else view.job.planned_start or view.job.queued_at
        for view in group
    )


def _in_view(views: Sequence[JobView]) -> list[Group]:
    """The jobs that come next, and then the latest runs. A sweep has one lane."""
    drawn = [
        view
        for view in views
        if view.job.kind not in (Kind.SCHEDULE, Kind.IMPORTED)
        and (view.actual or (view.job.plan and view.job.state != State.DONE))
    ]
    ahead, done = list[Group](), list[Group]()
    for group in sorted(sweeps.folded(drawn, _LANES), key=_begins):
        (done if all(view.job.state == State.DONE for view in group) else ahead).append(group)
    latest = _begins(ahead[0] if ahead else done[-1]) if ahead or done else 0
    recent = [group for group in done[-_LANES:] if _begins(group) > latest - _LOOK_BACK_S]
    return sorted([*recent, *ahead[:_LANES]][-_LANES:], key=_begins)


def _spans(group: Group, now: float) -> Spans:
    found: Spans = {"ran": [], "unsure": [], "planned": []}
    for view in group:
        job = view.job
        if view.actual:
            worked = spans.worked(job, view.actual, view.folder if view.actual.paused_s else None)
            found["ran" if worked else "unsure"] += worked or [spans.whole(view.actual)]
        if job.plan and job.state != State.DONE:
            found["planned"] += [(max(a, now), b) for a, b in job.plan.segments if b > now]
    return found


def _joined(every: Iterable[Span], start: float, end: float, clock: Clock) -> list[list[int]]:
    found: list[Span] = []
    for a, b in sorted((max(a, start), min(b, end)) for a, b in every if a < end and b > start):
        if found and a - found[-1][1] < (end - start) / _STEPS:
            found[-1] = found[-1][0], max(found[-1][1], b)
        else:
            found.append((a, b))
    return [[clock(a), clock(b)] for a, b in found]


def _curve(views: list[JobView], start: float, end: float, clock: Clock) -> list[Point]:
    """Each job keeps a user's figures only from its own submission, so they are joined."""
    points: list[Point] = []
    for view in sorted(views, key=lambda view: view.job.submitted_at):
        with suppress(EcoschedError):
            if view.folder and start < end:
                series = view.folder.grid().series(start, end)
                first, last = max(start, series.start), min(end, series.end)
                if first < last:
                    points, start = points + clock.steps(series, first, last), last
    return points


def _curve_name(view: JobView, number: int | None) -> str:
    """Numbered in the caption's order, where two grids are in one region."""
    return " ".join(map(str, filter(None, (view.job.source.region, "intensity", number))))


def _lanes(groups: list[Group], others: Sequence[Reservation], now: float) -> dict[str, Spans]:
    lanes = {}
    for label, group in zip(sweeps.folded_labels(groups), groups, strict=True):
        found = _spans(group, now)
        if every := [start for some in found.values() for start, _ in some]:
            queued_at = min(view.job.queued_at for view in group)
            lanes[label] = found | {"waited": [(queued_at, min(every))]}
    theirs = defaultdict(list)
    for each in (each for each in others if each.start < now + _LOOK_AHEAD_S):
        theirs[each.user].append((max(each.start, now), min(each.end, now + _LOOK_AHEAD_S)))
    return lanes | {f"Reserved by {u}": {"reserved": theirs[u]} for u in list(theirs)[:_OTHERS]}


def chart(views: Sequence[JobView], now: float, others: Sequence[Reservation] = ()) -> Chart | None:
    groups = _in_view(views)
    if not (lanes := _lanes(groups, others, now)):
        return None
    kinds = [pair for lane in lanes.values() for pair in lane.items()]
    first = min(start for kind, some in kinds for start, _ in some if kind != "waited")
    first = max(min(start for _, some in kinds for start, _ in some), first - _LOOK_BACK_S)
    # Up to the deadlines, so that the hours that a plan passed over show too.
    deadlines = (g[-1].job.deadline or 0 for g in groups if g[-1].job.state == State.WAITING)
    last = min(max(deadlines, default=0), now + _LOOK_AHEAD_S)
    last = max(last, *(end for _, some in kinds for _, end in some))
    margin_s = 0.02 * (last - first) + 0.5
    start, end, clock = first - margin_s, last + margin_s, Clock(last)
    by_grid = defaultdict(list)
    for group in groups:
        for view in {view.job.site: view for view in group}.values():
            by_grid[sources.grid_line(view.job.source, dated=False)].append(view)
    grids = sorted(by_grid.items(), key=lambda pair: -len(pair[1]))[:_CURVES]
    regions = {group[0].job.source.region for _, group in grids}
    count = sum(map(len, groups))
    some = f"It shows the latest and next {counted(count, 'job')}. " * (0 < count < len(views))
    return {
        "kind": "timeline",
        "section": "timeline",
        "title": "The queue over the grid's intensity",
        "caption": some + "; ".join(line for line, _ in grids) + "." * bool(grids),
        "zone": clock.zone,
        "span": [clock(start), clock(end)],
        "now": clock(now) if start < now < end else None,
        "curves": [
            {
                "name": _curve_name(group[0], number if len(regions) < len(grids) else None),
                "points": _curve(group, start, end, clock),
            }
            for number, (_, group) in enumerate(grids, 1)
        ],
        "lanes": [
            {"label": units.spelled_out(label)}
            | {kind: _joined(some, start, end, clock) for kind, some in lane.items()}
            for label, lane in lanes.items()
        ],
    }
