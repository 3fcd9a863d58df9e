"""What the report on many jobs says."""

from collections import Counter
from collections.abc import Sequence

from ecosched.data.sources import MARGINAL, is_observed
from ecosched.formats import units
from ecosched.formats.times import clock
from ecosched.formats.units import counted
from ecosched.reports.figures import rates, summary
from ecosched.reports.figures.selection import Selection
from ecosched.reports.figures.summary import LABELS, Summary
from ecosched.reports.figures.view import JobView, known_sum, moment_of, without_rounding
from ecosched.reports.sections import sites, sources, sweeps
from ecosched.reports.sections.labels import id_ranges, labels
from ecosched.reports.sections.one_job import WALL_NOTE, saving_caveat
from ecosched.reports.sections.wording import UNKNOWN, Section, Table, percent, shown
from ecosched.scheduler.jobs.job import Kind, State

_MOST_GRIDS = 6
_MOST_POINTS = 100


def period(book: Summary) -> str:
    moments = [moment_of(view.job) for view in book.ran or book.views]
    days = [clock(moment, "%d %b %Y").lstrip("0") for moment in (min(moments), max(moments))]
    return " to ".join(dict.fromkeys(days))


def scope(selection: Selection, ids: Sequence[int]) -> str:
    """Which jobs were asked for. Empty for all of them."""

    def moment(at: float) -> str:
        return clock(at, "%d %b %Y %H:%M").lstrip("0").removesuffix(" 00:00")

    chosen = {
        "name": selection.names,
        "project": selection.projects,
        "site": selection.sites,
        "sweep": selection.sweeps,
        "user": selection.users,
        "ids": [id_ranges(ids)] if ids else [],
        "from": [] if selection.since is None else [moment(selection.since)],
        "before": [] if selection.until is None else [moment(selection.until)],
    }
    return ", ".join(f"{k} {' or '.join(map(str, each))}" for k, each in chosen.items() if each)


def title(book: Summary) -> str:
    if sweeps.is_one(book.views):
        return sweeps.title([view.job for view in book.views])
    return f"{counted(len(book.views), 'job')}, {period(book)}"


def saving_cover(book: Summary) -> str:
    """The runs that the saving is of, where the total CO2 is of others too."""
    compared = sum(view.saved_co2_g is not None for view in book.ran)
    return f"{compared:,} of {counted(len(book.ran), 'run')}" * (compared < len(book.ran))


def partial_runs(book: Summary) -> str:
    going = sum(view.job.state != State.DONE for view in book.ran)
    cut = sum(view.partial for view in book.ran) - going
    counts = {"still going": going, "that ended early": cut}
    return " and ".join(f"{counted(n, 'run')} {how}" for how, n in counts.items() if n)


def saving_line(book: Summary) -> str | None:
    saved_g, run_now_g = book.totals["saved_co2_g"], book.totals["run_now_co2_g"]
    if saved_g is None or not run_now_g:
        return None
    saved_g = without_rounding(saved_g, run_now_g)
    only = f"; only {cover} can be compared in this way" if (cover := saving_cover(book)) else ""
    return (
        f"{units.mass(saved_g)} ({saved_g / run_now_g:.1%}) against starting each at submission "
        f"({units.mass(run_now_g)}), net of pilots, pauses and transfers"
        + sites.saving_split(book.ran)
        + only
        + saving_caveat([view for view in book.ran if view.saved_co2_g is not None])
    )


def _totals(book: Summary) -> Section:
    total = book.totals
    states = Counter(view.status for view in book.views).most_common()
    facts = [("Jobs", ", ".join(f"{count:,} {status}" for status, count in states))]
    facts += [("Only", book.scope)] if book.scope else []
    if book.ran:
        gpus = f", {units.number(total['gpu_hours'])} GPU-hours" if total["gpu_hours"] else ""
        facts.append(("Run time", units.duration(total["duration_s"]) + gpus))
        facts.append(("Energy", units.energy(total["energy_kwh"])))
    if co2_g := total["co2_g"]:
        facts.append(("CO2", f"{units.mass(co2_g)}: {rates.equivalents_text(co2_g)}"))
    if line := saving_line(book):
        facts.append(("CO2 saved", line))
    if (cost := book.cost_of(book.ran)) and cost.total is not None:
        facts.append(("Cost", book.rates.money(cost.total)))
    if book.sci:
        facts.append(("SCI", f"On average, {book.rates.sci_text(book.sci)}"))
    remarks = []
    if total["overhead_energy_kwh"] is not None:
        co2 = shown(total["overhead_co2_g"], units.mass)
        kwh = units.energy(total["overhead_energy_kwh"])
        remarks.append(f"Pilots and earlier attempts used a further {kwh}, {co2} CO2.")
    if not summary.adds_up(book.views):
        remarks.append("CO2 has no total: marginal and average figures do not add up.")
    if partial := partial_runs(book):
        remarks.append(f"The totals include the partial figures of {partial}.")
    if unpriced := sum(bool(view.actual and view.actual.co2_g is None) for view in book.ran):
        remarks.append(f"The CO2 of {counted(unpriced, 'run')} is unknown, and left out.")
    return Section("totals", "Totals", facts=facts, remarks=remarks)


def trend_table(book: Summary) -> Table:
    rows, split = [], {"By moving": "saved_by_moving_co2_g"} if sites.saving_split(book.ran) else {}
    for key, views in book.groups.items():
        total, cost = summary.totals(views), book.cost_of(views)
        rows.append(
            [
                key or "(none)",
                f"{len(views):,}",
                shown(total["energy_kwh"], units.energy),
                shown(total["co2_g"], units.mass),
                *(shown(total[name], units.mass) for name in ("saved_co2_g", *split.values())),
                *([shown(cost.total, book.rates.money)] if cost else []),
            ]
        )
    if book.by not in summary.PERIODS:
        sizes = [known_sum(v.actual.co2_g for v in g if v.actual) for g in book.groups.values()]
        rows = [rows[at] for at in sorted(range(len(rows)), key=lambda at: -(sizes[at] or 0))]
    first = "Week of" if book.by == "week" else book.by.capitalize()
    header = [first, "Runs", "Energy", "CO2", "Saved", *split, "Cost"][: len(rows[0])]
    return Table(header, rows)


def _trend(book: Summary) -> Section:
    telling = len(book.groups) > (0 if book.asked_by else 1)
    return Section("trend", f"By {book.by}", trend_table(book) if telling else None)


def _months_by_user(book: Summary) -> Section:
    if book.by != "user" or not book.ran:
        return Section("months", "")
    tables = {u: trend_table(Summary(own, book.rates, "month")) for u, own in book.groups.items()}
    rows = [[row[0], user or "(none)", *row[1:5]] for user, t in tables.items() for row in t.rows]
    header = ["Month", "User", "Runs", "Energy", "CO2", "Saved"]
    return Section("months", "By month and user", Table(header, sorted(rows), 1, 2))


def _accuracy(book: Summary) -> Section:
    rows = [
        [
            LABELS[key],
            f"{each.jobs:,}",
            f"{each.median_error_pct:,.1f}%",
            percent(each.bias_pct),
            f"{each.ranges_held:,} of {each.ranges:,} ({each.ranges_held / each.ranges:.0%})"
            if each.ranges
            else UNKNOWN,
        ]
        for key, each in book.accuracy.items()
    ]
    if not rows:
        return Section("accuracy", "")
    remark = (
        "Of jobs that succeeded. A bias above zero means that predictions were too high. Ranges "
        "from pilots are meant to hold nine times in ten."
    )
    table = Table(["", "Jobs", "Median error", "Bias", "Range held"], rows)
    return Section("accuracy", "How good the estimates were", table, remarks=[remark])


def jobs_table(views: Sequence[JobView]) -> Table:
    named = labels([view.job for view in views])
    rows = [
        [
            str(view.job.id),
            named[view.job.key],
            view.status,
            shown(view.actual.energy_kwh if view.actual else None, units.energy),
            shown(view.actual.co2_g if view.actual else None, units.mass),
            shown((view.error_pct() or {}).get("co2"), percent),
            shown(view.saved_co2_g if view.actual else None, units.mass),
        ]
        for view in views
    ]
    return Table(["ID", "Name", "State", "Energy", "CO2", "CO2 error", "Saved"], rows, 1, 3)


def largest_first(book: Summary) -> list[JobView]:
    """By CO2; by energy where that has no total, or is unknown."""
    by_co2 = summary.adds_up(book.views)

    def size(view: JobView) -> tuple[float, float]:
        used = view.actual
        return ((used.co2_g or 0) * by_co2, used.energy_kwh) if used else (-1, 0)

    return sorted(book.views, key=size, reverse=True)


def _jobs(book: Summary, most: int) -> Section:
    if sweeps.is_one(book.views):
        return sweeps.ranking(book.views, max(most, _MOST_POINTS))
    return largest(book, most)


def largest(book: Summary, most: int) -> Section:
    if len(book.views) <= most:
        return Section("jobs", "Jobs", jobs_table(book.views))
    remark = f"The page (--html) and the CSV export (--csv) list all {len(book.views):,}."
    listed = jobs_table(largest_first(book)[:most])
    return Section("jobs", f"The {most} largest jobs", listed, remarks=[remark])


def methods_line(views: Sequence[JobView]) -> str | None:
    """How much of the energy was measured, apportioned, modelled or imported."""
    kwh: dict[str, float] = {}
    for view in views:
        if view.actual and view.job.kind == Kind.IMPORTED:
            kwh["imported"] = kwh.get("imported", 0) + view.actual.energy_kwh
        elif view.actual:
            for part in view.actual.components.values():
                kwh[part.method] = kwh.get(part.method, 0) + part.energy_kwh
    whole, ranked = sum(kwh.values()), sorted(kwh.items(), key=lambda pair: -pair[1])
    shares = [(method, 100 * each / whole) for method, each in ranked if each]
    return ", ".join(f"{'under 1' if s < 1 else round(s)}% {m}" for m, s in shares) or None


def grid_lines(views: Sequence[JobView]) -> list[str]:
    grids = Counter(sources.grid_line(view.job.source, dated=False) for view in views)
    lines = [f"{line} ({counted(n, 'run')})" for line, n in grids.most_common(_MOST_GRIDS)]
    return lines + [f"and {len(grids) - _MOST_GRIDS} more"] * (len(grids) > _MOST_GRIDS)


def pue_line(views: Sequence[JobView]) -> str:
    pues = [view.job.pue for view in views]
    return " to ".join(dict.fromkeys(f"{pue:g}" for pue in (min(pues), max(pues))))


def source_remarks(views: Sequence[JobView]) -> list[str]:
    remarks = []
    if unobserved := sum(not is_observed(view.job.source) for view in views):
        remarks.append(
            f"The CO2 of {counted(unobserved, 'run')} rests on averages or a forecast, not on what "
            "the grid did."
        )
    if len({view.job.source.basis for view in views}) > 1 and summary.adds_up(views):
        remarks.append("The grids' figures are on different bases, so their sum is approximate.")
    if any(view.job.source.basis == MARGINAL for view in views):
        remarks.append("Marginal rates show what running at another time changes, not a footprint.")
    return [*remarks, WALL_NOTE]


def _sources(book: Summary) -> Section:
    if not book.ran:
        return Section("sources", "")
    facts = [("Energy", line) for line in filter(None, [methods_line(book.ran)])]
    facts += [("Grid", line) for line in grid_lines(book.ran)]
    facts.append(("PUE", pue_line(book.ran)))
    return Section("sources", "Where the figures come from", None, facts, source_remarks(book.ran))


def sections(book: Summary, most_listed: int) -> list[Section]:
    found = [
        _jobs(book, most_listed),
        _totals(book),
        _trend(book),
        _months_by_user(book),
        _accuracy(book),
        _sources(book),
    ]
    return [section for section in found if section]
