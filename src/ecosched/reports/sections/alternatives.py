"""The better deals beside a plan, in words and as JSON."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ecosched.formats.times import clock, iso
from ecosched.reports.figures.view import JobView
from ecosched.scheduler.jobs.job import Job, Kind, State

if TYPE_CHECKING:  # `run` should not pay for loading the planner
    from ecosched.scheduler.planning.deals import Alternative


def lines(jobs: Sequence[Job], alternatives: "Sequence[Alternative]") -> list[str]:
    if not alternatives:
        return []
    views, first = [JobView(replace(j, state=State.WAITING), None, []) for j in jobs], jobs[0]
    run_now_g = sum(job.expected.run_now_co2_g for job in jobs if job.expected)
    found = [f"{round(100 * sum(view.saved_co2_g or 0 for view in views) / run_now_g)}% as planned"]
    for each in alternatives:
        aside = ", by the bundled averages" * each.on_averages
        ending = clock(each.finish, "%a %d %b %H:%M")
        found.append(f"{each.saving_pct:.0f}% with {each.flags}{aside}, done {ending}")
    if any(each.is_new_site for each in alternatives):
        found.append("Another site is taken to run it as fast, and sending files is not counted.")
    if all(job.started_at for job in jobs):
        found.append("It has started, so these are for next time.")
    elif first.kind != Kind.ESTIMATE:
        which = f"--sweep {first.sweep_id}" if jobs[1:] else first.id
        if not all(each.on_averages for each in alternatives):
            found.append(f"To take one, give its options to `ecosched move {which}`.")
        if any(each.on_averages for each in alternatives):
            found.append("One by the bundled averages means submitting again.")
    return found


def document(alternatives: "Sequence[Alternative]") -> dict[str, Any]:
    listed = [
        {
            "deadline": iso(each.deadline),
            "pausable": each.pausable,
            "site": each.site,
            "finish": iso(each.finish),
            "co2_g": each.co2_g,
            "saving_pct": each.saving_pct,
            "flags": each.flags,
        }
        for each in alternatives
    ]
    return {"alternatives": listed}
