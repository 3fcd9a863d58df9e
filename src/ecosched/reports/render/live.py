"""One frame of `queue --watch`."""

from collections.abc import Sequence
from contextlib import suppress

from ecosched.data.sources import summable
from ecosched.errors import EcoschedError
from ecosched.formats import units
from ecosched.formats.times import clock
from ecosched.reports.figures.view import JobView, known_sum
from ecosched.reports.render import terminal
from ecosched.reports.render.listings import awaited
from ecosched.reports.render.terminal import chart
from ecosched.reports.sections import sites
from ecosched.reports.sections.wording import roughly, shown
from ecosched.scheduler.jobs.job import State

_BAR = 10
_POWER_BYTES = 512  # about the last five seconds of a record
_STALE_S = 60
_CHART_LINES = 10


def power_w(view: JobView, now: float) -> float | None:
    """With the PUE, like every other figure."""
    recent = list(view.folder.run().samples(last_bytes=_POWER_BYTES)) if view.folder else []
    if len(recent) < 2 or now - recent[-1].time > _STALE_S:
        return None
    joules = recent[-1].energy_j - recent[0].energy_j
    seconds = recent[-1].elapsed_s - recent[0].elapsed_s
    return joules / seconds * view.job.pue if seconds > 0 else None


def watts_text(watts: float) -> str:
    return f"{units.number(watts / 1e3)} kW" if watts >= 999.5 else f"{units.number(watts)} W"


def _progress(view: JobView) -> str:
    ahead = view.prospect
    unreachable = view.job.siting.unreachable
    if view.job.state != State.RUNNING or not ahead or unreachable:
        return sites.state(view.job, view.status)
    if ahead.share_done is None:
        return ahead.progress.describe() if ahead.progress else view.status
    full, empty = "█░" if terminal.can_draw_blocks() else "#."
    bar = (full * int(ahead.share_done * _BAR)).ljust(_BAR, empty)
    return f"{bar} {int(100 * ahead.share_done)}%"


def _left(view: JobView) -> str:
    ahead = view.prospect
    return roughly((ahead and ahead.estimate) or view.job.estimate, ahead.left_s if ahead else None)


def _more(views: Sequence[JobView], most: int) -> list[str]:
    return [f"and {len(views) - most:,} more"] * (len(views) > most)


def _active(views: Sequence[JobView], now: float, most: int) -> list[str]:
    rows = [
        [
            str(view.job.id),
            view.job.name,
            _progress(view),
            _left(view),
            shown(power_w(view, now), watts_text),
            shown(view.actual.co2_g if view.actual else None, units.mass),
        ]
        for view in views[:most]
    ]
    header = ["ID", "Name", "Progress", "Left", "Power", "CO2 so far"]
    return ["", terminal.table(header, rows, 1, one_line=True), *_more(views, most)] if rows else []


def _next_window(view: JobView, now: float) -> tuple[float, float] | None:
    job = view.job
    segments = job.plan.segments if job.plan else []
    ahead = (s for s in segments if s[0] > now or (job.state == State.WAITING and s[1] > now))
    return next(ahead, None)


def _start(view: JobView, now: float) -> float:
    window = _next_window(view, now)
    return window[0] if window else view.job.next_tick or view.job.planned_start or now


def _coming(views: Sequence[JobView], now: float, most: int) -> list[str]:
    rows = []
    for view in views[:most]:
        job, start, window = view.job, _start(view, now), _next_window(view, now)
        when = f"{clock(start, '%a %H:%M')}, in {units.duration(round(start - now))}"
        rows.append(
            [
                str(job.id),
                job.name,
                awaited(view, start, now) or when,
                roughly(job.estimate, window[1] - window[0] if window else None),
                roughly(job.estimate, job.expected.co2_g if job.expected else None, units.mass),
            ]
        )
    header = ["ID", "Coming", "Start", "For", "CO2"]
    return ["", terminal.table(header, rows, 1, one_line=True), *_more(views, most)] if rows else []


def _curve(view: JobView, now: float) -> list[str]:
    window, source = _next_window(view, now), view.job.source
    if window and view.folder and source.flat_g_per_kwh is None:
        end = max(view.job.deadline or 0, window[1])
        with suppress(EcoschedError):
            bars = chart(view.folder.grid().series(now, end), now, end, window)
            return ["", f"Job {view.job.id}'s next window", bars]
    return []


def frame(views: Sequence[JobView], now: float, height: int) -> str:
    """Fitted to `height` lines, as far as it can be."""
    active = [v for v in views if v.job.state not in (State.WAITING, State.DONE)]
    coming = [
        v for v in views if v.job.state == State.WAITING or (v.prospect and _next_window(v, now))
    ]
    coming.sort(key=lambda view: (view.job.held, _start(view, now)))
    ended = [view for view in views if view.job.state == State.DONE][-3:]
    waiting = sum(view.job.state == State.WAITING for view in views)
    parts = [f"{len(active):,} active", f"{waiting:,} waiting"]
    if (watts := known_sum(power_w(view, now) for view in active)) is not None:
        parts.append(watts_text(watts))
    grams = known_sum(view.actual.co2_g for view in active if view.actual)
    if grams is not None and summable(view.job.source for view in active):
        parts.append(f"{units.mass(grams)} CO2 so far")
    lines = [f"{clock(now, '%a %H:%M:%S %Z')}  {', '.join(parts)}"]
    rows = max(height - 8 - len(ended), 2)
    most_active = min(len(active), max(rows - len(coming), rows * 2 // 3)) + len(ended)
    lines += _active([*ended, *active], now, most_active)
    lines += _coming(coming, now, max(rows + len(ended) - most_active, 1))
    if coming and "\n".join(lines).count("\n") + _CHART_LINES + 2 <= height:
        lines += _curve(coming[0], now)
    return "\n".join(lines)
