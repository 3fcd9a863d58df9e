"""One job in the live view: what it runs, where it stands, and the end of its output."""

import shlex
from dataclasses import dataclass

from ecosched.api.client import Client
from ecosched.formats.times import clock
from ecosched.reports.figures.view import JobView
from ecosched.reports.sections import one_job, sites
from ecosched.reports.sections.sources import grid_line
from ecosched.reports.sections.wording import Section
from ecosched.tracker.progress.counters import without_escapes
from ecosched.tracker.run.folder import last_lines, parts_of

_LINES = 200
_EVENTS = 20
_SAMPLES = 2000


@dataclass(frozen=True)
class Details:
    id: int
    title: str
    warnings: list[str]
    sections: list[Section]
    log_title: str
    log: list[str]


def _log(view: JobView) -> list[str]:
    """Only the end is read, so a log of any size is quick."""
    if not (view.folder and view.job.run_name):
        return []
    parts = parts_of(view.folder.run())[-_LINES:]
    lines = [
        line for p in parts for log in (p.output, p.errors) for line in last_lines(log, _LINES)
    ]
    return [without_escapes(line).expandtabs() for line in lines[-_LINES:]]


def of(client: Client, job_id: int) -> Details:
    session, job = client.session(), client.job(job_id).record
    view = JobView.of(session.home, job, most_samples=_SAMPLES)
    moments = {"Submitted": job.submitted_at, "Deadline": job.deadline, "Started": job.started_at}
    facts = [
        ("Command", shlex.join(job.spec.command)),
        ("Directory", job.captured.directory),
        *((label, clock(moment)) for label, moment in moments.items() if moment),
        ("Why", job.reason),
        *sites.facts(job),
        *one_job.prospect_facts(view),
        ("Saving", one_job.saving_line(view) or ""),
        ("Grid", grid_line(job.source)),
    ]
    history = [(clock(at, "%d %b %H:%M"), text) for at, text in session.store.events(job)]
    is_pilot = (job.run_name or "").startswith("pilot")
    return Details(
        job.id,
        one_job.title(view),
        view.warnings,
        [
            Section("facts", "", one_job.comparison_table(view), [f for f in facts if f[1]]),
            Section("history", "History", facts=history[-_EVENTS:]),
        ],
        "The end of its pilot's output" if is_pilot else "The end of its output",
        _log(view),
    )
