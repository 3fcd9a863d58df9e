"""The JSON documents. Their keys are a promise: add to them, never rename or remove."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from ecosched.reports.sources import source_document, summable
from ecosched.reports.view import JobView
from ecosched.scheduler.jobs import Event, Job, Kind
from ecosched.scheduler.outlook import Outlook
from ecosched.scheduler.records import Usage
from ecosched.times import iso

Document = dict[str, Any]


def _time(moment: float | None) -> str | None:
    return None if moment is None else iso(moment)


def _usage(usage: Usage) -> Document:
    return {
        "duration_s": usage.duration_s,
        "energy_kwh": usage.energy_kwh,
        "co2_g": usage.co2_g,
        "cpu_s": usage.cpu_s,
        "paused_s": usage.paused_s,
        "paused_energy_kwh": usage.paused_energy_kwh,
        "peak_memory_bytes": usage.peak_memory_bytes,
        "peak_gpu_memory_bytes": usage.peak_gpu_memory_bytes,
        "components": {name: asdict(part) for name, part in usage.components.items()},
    }


def _predicted(job: Job) -> Document | None:
    if not (job.estimate and job.prediction):
        return None
    return asdict(job.estimate) | {
        "co2_g": job.prediction.co2_g,
        "co2_range_g": job.prediction.co2_range_g,
    }


def _progress(ahead: Outlook) -> Document:
    progress = ahead.progress
    done, total, unit = progress.counted() if progress else (None, None, None)
    return {
        "done": done,
        "total": total,
        "unit": unit,
        "share_done": ahead.share_done,
        "left_s": ahead.left_s,
        "estimate": ahead.estimate and asdict(ahead.estimate),
    }


def job_document(view: JobView, events: Sequence[Event] | None = None) -> Document:
    job, stored = view.job, view.job.kind != Kind.ESTIMATE
    document = {
        "id": job.id if stored else None,
        "name": job.name,
        "command": job.request.command,
        "directory": job.request.directory,
        "site": "local",
        "region": job.source.region,
        "state": job.state if stored else None,
        "outcome": job.outcome,
        "exit_code": job.exit_code,
        "reason": job.reason,
        "submitted_at": iso(job.submitted_at),
        "deadline": _time(job.deadline),
        "not_before": _time(job.request.not_before),
        "planned_start": _time(job.planned_start),
        "segments": job.plan and [[iso(start), iso(end)] for start, end in job.plan.segments],
        "planned_co2_g": job.expected and job.expected.co2_g,
        "started_at": _time(job.started_at),
        "finished_at": _time(job.finished_at),
        "cpus": job.cpus,
        "gpus": job.gpus,
        "memory_gb": job.memory_gb or None,
        "after": job.request.after,
        "pausable": job.request.pausable,
        "cron": job.request.recurrence and job.request.recurrence.expression,
        "next_tick": _time(job.next_tick),
        "schedule_id": job.schedule_id,
        "pue": job.request.pue,
        "max_co2_g": job.request.max_co2_g,
        "max_energy_kwh": job.request.max_energy_kwh,
        "attempt": job.attempt,
        "intensity": source_document(job.source),
        "predicted": _predicted(job),
        "progress": view.outlook and _progress(view.outlook),
        "actual": view.actual and _usage(view.actual) | {"partial": view.partial},
        "pilot": job.pilot and _usage(job.pilot),
        "earlier_runs": [_usage(usage) for usage in job.earlier_runs],
        "error_pct": view.error_pct(),
        "run_now_co2_g": view.run_now_co2_g,
        "saved_co2_g": view.saved_co2_g,
        "warnings": view.warnings,
        "notes": view.notes,
    }
    if events is not None:
        document["events"] = [{"at": iso(event.at), "text": event.text} for event in events]
    return document


def _sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def totals(views: Sequence[JobView]) -> Document:
    """Only what was really used: a job that has not run adds no prediction."""
    runs = [view.actual for view in views if view.actual]
    extra = [u for view in views for u in (view.job.pilot, *view.job.earlier_runs) if u]
    added: Document = {
        "jobs": len(views),
        "duration_s": _sum(run.duration_s for run in runs),
        "energy_kwh": _sum(run.energy_kwh for run in runs),
        "co2_g": _sum(run.co2_g for run in runs),
        "overhead_energy_kwh": _sum(usage.energy_kwh for usage in extra),
        "overhead_co2_g": _sum(usage.co2_g for usage in extra),
        "run_now_co2_g": _sum(view.run_now_co2_g for view in views if view.actual),
        "saved_co2_g": _sum(view.saved_co2_g for view in views if view.actual),
    }
    if not summable(view.job.source for view in views if view.actual or view.job.pilot):
        added |= {key: None for key in added if key.endswith("co2_g")}
    return added
