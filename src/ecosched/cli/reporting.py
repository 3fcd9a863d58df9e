"""The steps of `report` and `compare`."""

import json
import os
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import click

from ecosched import config
from ecosched.cli import session
from ecosched.cli.options import print_json
from ecosched.data import choice
from ecosched.data.services import live
from ecosched.errors import InputError
from ecosched.formats.times import local_zone
from ecosched.reports.figures.account import Account
from ecosched.reports.figures.rates import Rates
from ecosched.reports.figures.selection import Selection, parse_bound
from ecosched.reports.figures.summary import Summary
from ecosched.reports.figures.view import JobView
from ecosched.reports.render import documents, markdown, prometheus, sheets, terminal
from ecosched.reports.render.terminal import as_text
from ecosched.reports.sections import comparison, many_jobs, one_job
from ecosched.scheduler.accounting import settling
from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.jobs.job import Job

_LISTED = 20


@dataclass(frozen=True)
class Wishes:
    form: str | None
    job_ids: tuple[int, ...]
    since: str | None
    until: str | None
    names: tuple[str, ...]
    projects: tuple[str, ...]
    sites: tuple[str, ...]
    by: str | None
    page: Path | None
    output: Path | None
    embodied: str | None
    lifetime_years: str | None
    resource_share: str | None
    offline: bool

    def selection(self) -> Selection:
        now, zone = time.time(), local_zone()
        since = None if self.since is None else parse_bound(self.since, "--since", now, zone)[0]
        until = None if self.until is None else parse_bound(self.until, "--until", now, zone)[1]
        return Selection(since, until, self.names, self.projects, self.sites)

    def over(self, settings: config.Config) -> config.Config:
        typed = {
            "embodied_co2": (self.embodied, "--embodied"),
            "lifetime_years": (self.lifetime_years, "--lifetime-years"),
            "resource_share": (self.resource_share, "--resource-share"),
        }
        values = {
            k: config.PARSERS[k](text, name)
            for k, (text, name) in typed.items()
            if text is not None
        }
        return replace(settings, **values)


def _warn(text: str) -> None:
    click.echo(terminal.paragraph(text, "Warning: ", 2), err=True)


def _settings(queue: Queue) -> config.Config:
    try:
        return config.load(queue.home.config)
    except InputError as error:  # a slip in the settings must not withhold a report
        _warn(f"the settings were passed over. {error.cause}")
        return config.Config(offline=True)


def settled(queue: Queue, jobs: list[Job], offline: bool = False) -> list[Job]:
    """The jobs, priced with the grid's observed figures where those can be had in seconds."""
    if not any(map(settling.awaits_settling, jobs)):
        return jobs
    try:
        access = choice.access_for(config.load(queue.home.config), offline)
        return settling.settle(queue, jobs, lambda job: access, time.time(), live.Patience())
    except InputError as error:
        _warn(f"not settled. {error.cause}")
        return jobs


def _write(path: Path, text: str) -> None:
    """In one step, so that a collector never reads half; and readable by it, as umask allows."""
    if path.exists() and not path.is_file():  # /dev/stdout, or a pipe
        path.write_text(text, encoding="utf-8")
        return
    target = path.resolve()
    aside = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        aside.write_text(text, encoding="utf-8")
        if target.exists():
            aside.chmod(target.stat().st_mode)
        os.replace(aside, target)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}.", "Give a file in a folder that you can write."
        ) from error
    finally:
        aside.unlink(missing_ok=True)


def _text(book: Summary, account: Account | None, wishes: Wishes) -> str:
    if account:
        return as_text(one_job.title(account.view), one_job.sections(account))
    if not book.views:
        return "No jobs match." if wishes.selection() else "No jobs yet."
    listed = many_jobs.sections(book, max(_LISTED, len(wishes.job_ids)))
    return as_text(many_jobs.title(book), listed)


def _rendered(book: Summary, account: Account | None, wishes: Wishes) -> str:
    match wishes.form:
        case "csv":
            return sheets.ours(book)
        case "codecarbon":
            return sheets.codecarbon(book.views)
        case "prometheus":
            return prometheus.text(book)
        case "markdown":
            return markdown.text(book)
        case "json" if account and wishes.job_ids:
            return json.dumps(documents.account_document(account), indent=2, allow_nan=False) + "\n"
        case "json":
            indent = 2 if len(book.views) <= 1000 else None  # indenting is five times slower
            return (
                json.dumps(documents.ledger_document(book), indent=indent, allow_nan=False) + "\n"
            )
    return _text(book, account, wishes) + "\n"


def report(wishes: Wishes) -> None:
    selection, queue = wishes.selection(), session.open_queue()
    rates = Rates(wishes.over(_settings(queue)))
    named = [queue.store.get(job_id) for job_id in dict.fromkeys(wishes.job_ids)]
    chosen = list(filter(selection.holds, named or queue.store.jobs(finished_too=True)))
    views = [JobView.of(queue, job) for job in settled(queue, chosen, wishes.offline)]
    book, account = Summary(views, rates, wishes.by), None
    if len(views) == 1 and len(wishes.job_ids) <= 1 and not wishes.by:
        account = Account(views[0], rates)
    if wishes.page:
        from ecosched.reports.render import page

        if not views:
            raise InputError(_text(book, None, wishes), "No page was written.")
        _write(wishes.page, page.of_job(account) if account else page.of_many(book, time.time()))
        told = bool(wishes.form)  # then stdout is the export's alone
        click.echo(terminal.paragraph(f"Wrote {wishes.page}."), err=told)
        if not (wishes.form or wishes.output):
            return
    text = _rendered(book, account, wishes)
    if wishes.output:
        _write(wishes.output, text)
    elif wishes.form in (None, "text"):
        click.echo(text, nl=False)
    else:  # for other programs, so UTF-8 in any locale
        sys.stdout.buffer.write(text.encode())


def _variant(
    queue: Queue, text: str, rates: Rates, pilots: bool, offline: bool
) -> comparison.Variant:
    if text.isdecimal():
        [job] = settled(queue, [queue.store.get(int(text[:30]))], offline)
        view = JobView.of(queue, job)
        return comparison.Variant.of(documents.job_document(view), rates, rates.cost(view), pilots)
    try:
        job_document = json.loads(Path(text).read_bytes())
        variant = comparison.Variant.of(job_document, rates, None, pilots)
        comparison.document(variant, variant, rates)  # reads every key that it will need
        return variant
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise InputError(
            f"{text!r} is neither a job's id nor a file with a job's JSON.",
            "Give an id from `ecosched queue --all`, or the output of `ecosched estimate --json`.",
        ) from None


def compare(texts: tuple[str, str], pilots: bool, offline: bool, as_json: bool) -> None:
    queue = session.open_queue()
    rates = Rates(_settings(queue))
    a, b = (_variant(queue, text, rates, pilots, offline) for text in texts)
    if as_json:
        print_json(comparison.document(a, b, rates))
    else:
        click.echo(as_text("B against A", comparison.sections(a, b, rates)))
