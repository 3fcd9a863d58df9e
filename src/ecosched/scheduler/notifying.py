"""Telling the user that a job started, ended or failed.

A tick only leaves a file and starts `notifier`, so nothing that a command or a webhook does can
reach the queue. A message holds figures and names: no arguments, paths or environment.
"""

import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ecosched import atomic, config, detached, locks, units
from ecosched.data.services.access import Access
from ecosched.home import Home
from ecosched.scheduler.jobs import Job, Kind, Outcome, State
from ecosched.times import iso

_log = logging.getLogger(__name__)


def outbox(home: Home) -> Path:
    return home.state / "notifications"


def _event(before: Job, after: Job) -> str | None:
    if after.kind in (Kind.ESTIMATE, Kind.SCHEDULE) or before.state == after.state:
        return None
    if after.state == State.DONE:
        return "end" if after.outcome in (Outcome.SUCCEEDED, Outcome.CANCELLED) else "fail"
    return "start" if after.state == State.RUNNING and before.state != State.PAUSED else None


def _message(event: str, job: Job) -> dict[str, Any]:
    usage = job.actual if job.state == State.DONE else None
    endings = {Outcome.CANCELLED: "was cancelled", Outcome.LOST: "was lost"}
    endings[Outcome.OVER_BUDGET] = "went over its budget"
    happened = endings.get(job.outcome, job.outcome) if job.outcome else "started"
    text = f"Job {job.id}, {units.spelled_out(job.name)}, {happened}"
    if usage:
        text += f": {units.duration(usage.duration_s)}, {units.energy(usage.energy_kwh)}"
        text += "" if usage.co2_g is None else f", {units.mass(usage.co2_g)} CO2"
    described = {
        "id": job.id,
        "name": job.name,
        "project": job.request.project,
        "outcome": job.outcome,
        "exit_code": job.exit_code,
        "duration_s": usage and usage.duration_s,
        "energy_kwh": usage and usage.energy_kwh,
        "co2_g": usage and usage.co2_g,
    }
    return {"event": event, "at": iso(time.time()), "text": f"{text}.", "job": described}


def announce(home: Home, changes: Sequence[tuple[Job, Job]]) -> None:
    """Send word of these jobs, each before and after a stored change. Never raises."""
    try:
        events = [(event, after) for before, after in changes if (event := _event(before, after))]
        if not events:
            return
        settings = config.load(home.config)
        wanted = [(event, job) for event, job in events if event in settings.notify_on]
        if not (wanted and (settings.notify_command or settings.notify_webhook)):
            return
        folder, offline = (
            atomic.make_private_dir(outbox(home)),
            Access(settings, os.environ).offline,
        )
        for number, (event, job) in enumerate(wanted):
            letter = {"message": _message(event, job), "offline": offline or job.request.offline}
            atomic.write_json(folder / f"{time.time_ns()}-{number:06}.json", letter, durable=False)
        if (lock := locks.try_lock(folder / "lock")) is not None:
            arguments, log = [str(folder), str(home.config)], home.state / "notifications.log"
            detached.spawn("ecosched.notifier", arguments, log=log, lock=lock)
    except Exception:
        _log.exception("Could not send a notification")
