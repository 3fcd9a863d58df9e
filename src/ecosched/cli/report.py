"""`report`, `compare` and `clean`."""

import os
import re
import time
from pathlib import Path
from typing import Any

import click

from ecosched.api import reporting
from ecosched.api.reporting import FORMATS, ReportSpec
from ecosched.cli import console
from ecosched.cli.console import client, print_json, session
from ecosched.errors import InputError
from ecosched.formats import times, units
from ecosched.formats.units import counted
from ecosched.reports.render.terminal import as_text, paragraph
from ecosched.reports.sections import comparison

_FILE = click.Path(dir_okay=False, path_type=Path)
_STREAM = re.compile(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+")


def _write(path: Path, text: str) -> None:
    """In one step, so that a collector never reads half; and readable by it, as umask allows."""
    # /dev/stdout may lead to a log of the user's, which must not be replaced.
    if _STREAM.fullmatch(str(path)) or (path.exists() and not path.is_file()):
        with path.open("a", encoding="utf-8") as stream:
            stream.write(text)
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


@click.command()
@console.job_ids
@console.options(ReportSpec)
@click.option("--html", "page", type=_FILE, metavar="FILE", help="Write one self-contained page.")
@click.option(
    "--format", "form", type=click.Choice(FORMATS), metavar="NAME", help=", ".join(FORMATS) + "."
)
@click.option("--csv", "as_csv", is_flag=True, help="Print a row for each job.")
@console.as_json
@click.option("-o", "--output", type=_FILE, metavar="FILE", help="Replace this file in one step.")
def report(job_ids: tuple[str, ...], page: Path | None, output: Path | None, **given: Any) -> None:
    """Put predicted beside actual, for one job or many.

    \b
    Examples:
      ecosched report 3 --html unet.html
      ecosched report --since 2030-01 --project vision --by week
      ecosched report 3 --format markdown
    """
    asked = given.pop("form"), given.pop("as_csv") and "csv", given.pop("as_json") and "json"
    if len(forms := set(filter(None, asked))) > 1:
        raise click.UsageError("Give only one of --csv, --json and --format.")
    made, form = client().report(*job_ids, **given), next(iter(forms), "text")
    if page:
        _write(page, made.html())
        click.echo(paragraph(f"Wrote {page}."), err=bool(forms))  # or stdout is the export's alone
    if output:
        _write(output, made.text(form))
    elif form != "text":  # for other programs, so UTF-8 in any locale
        console.raw_stdout().write(made.text(form).encode())
    elif forms or not page:
        click.echo(made)


@click.command()
@click.argument("variants", nargs=2, metavar="A B")
@click.option("--pilots", is_flag=True, help="Compare the predictions, even of jobs that ran.")
@console.options(ReportSpec, only=["offline"])
@console.as_json
def compare(variants: tuple[str, str], pilots: bool, offline: bool, as_json: bool) -> None:
    """Put two variants side by side, whole and per epoch or step.

    Each is a job's id, or a file saved from `estimate --json`. A job that has not
    run is compared by its pilot.

    \b
    Examples:
      ecosched compare 3 4
      ecosched estimate --json train.py --act relu > a.json
      ecosched estimate --json train.py --act gelu > b.json
      ecosched compare a.json b.json
    """
    compared = reporting.variants(session(), variants, pilots, offline)
    if as_json:
        print_json(comparison.document(*compared))
    else:
        click.echo(as_text("B against A", comparison.sections(*compared)))


@click.command()
@click.option("--older-than", default="30d", metavar="D", help="Since they ended. Default: 30d.")
@click.option("--all", "however_recent", is_flag=True, help="Every finished job.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@console.as_json
def clean(older_than: str, however_recent: bool, dry_run: bool, as_json: bool) -> None:
    """Remove old jobs' logs, samples and saved environments.

    Their figures stay. They can no longer be retried, or priced again.

    \b
    Example:
      ecosched clean --older-than 7d
    """
    from ecosched.scheduler.accounting import cleaning

    age_s = 0.0 if however_recent else times.parse_duration(older_than, "--older-than")
    store, now = session().store, time.time()
    cleaned = cleaning.clean(store, now - age_s, now, dry_run)
    job_ids, freed_bytes = cleaned.job_ids, cleaned.freed_bytes
    if as_json:
        print_json({"jobs": job_ids, "freed_bytes": freed_bytes, "dry_run": dry_run})
    elif job_ids or freed_bytes:
        freed = f"{'Would free' if dry_run else 'Freed'} {units.size(freed_bytes)}"
        click.echo(f"{freed} from {counted(len(job_ids), 'job')}. Their figures stay.")
    else:
        hint = f" from jobs that ended over {older_than} ago; --all takes any finished job"
        click.echo(paragraph(f"Nothing to remove{hint * (not however_recent)}."))
