"""`report`, `compare` and `import`."""

from pathlib import Path
from typing import Any

import click

from ecosched.cli import options
from ecosched.cli.decorating import together
from ecosched.cli.options import JOB_ID, print_json

FORMATS = ("text", "json", "csv", "codecarbon", "prometheus", "markdown")
GROUPINGS = ("day", "week", "month", "year", "name", "project", "site")
_FILE = click.Path(dir_okay=False, path_type=Path)

offline = click.option("--offline", is_flag=True, help="Ask no grid service for observed figures.")
_filters = together(
    click.option("--since", metavar="DATE", help="From 2030-01-31, 2030-01, or 30d back."),
    click.option("--until", metavar="DATE", help="To the end of that day, month or year."),
    click.option("--name", "names", multiple=True, metavar="TEXT", help="Such as 'unet*'."),
    click.option("--project", "projects", multiple=True, metavar="TEXT", help="Of this project."),
    click.option("--site", "sites", multiple=True, metavar="NAME", help="On this site."),
)
_embodied = together(
    click.option("--embodied", metavar="MASS", help="The hardware's embodied CO2, for SCI."),
    click.option("--lifetime-years", metavar="N", help="Its life. Default: 4."),
    click.option("--resource-share", metavar="X", help="The job's share of it. Default: 1."),
)


@click.command()
@click.argument("job_ids", type=JOB_ID, nargs=-1, metavar="[ID]...")
@_filters
@click.option("--by", type=click.Choice(GROUPINGS), metavar="WHAT", help=", ".join(GROUPINGS) + ".")
@click.option("--html", "page", type=_FILE, metavar="FILE", help="Write one self-contained page.")
@click.option(
    "--format", "form", type=click.Choice(FORMATS), metavar="NAME", help=", ".join(FORMATS) + "."
)
@click.option("--csv", "as_csv", is_flag=True, help="Print a row for each job.")
@options.as_json
@click.option("-o", "--output", type=_FILE, metavar="FILE", help="Replace this file in one step.")
@_embodied
@offline
def report(as_csv: bool, as_json: bool, form: str | None, **typed: Any) -> None:
    """Put predicted beside actual, for one job or many.

    \b
    Examples:
      ecosched report 3 --html unet.html
      ecosched report --since 2030-01 --project vision --by week
      ecosched report 3 --format markdown
    """
    from ecosched.cli import reporting

    forms = {name for name in (form, as_csv and "csv", as_json and "json") if name}
    if len(forms) > 1:
        raise click.UsageError("Give only one of --csv, --json and --format.")
    reporting.report(reporting.Wishes(next(iter(forms), None), **typed))


@click.command()
@click.argument("variants", nargs=2, metavar="A B")
@click.option("--pilots", is_flag=True, help="Compare the predictions, even of jobs that ran.")
@offline
@options.as_json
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
    from ecosched.cli import reporting

    reporting.compare(variants, pilots, offline, as_json)


@click.command("import")
@click.argument("files", type=_FILE, nargs=-1, required=True, metavar="FILE...")
@click.option("--timezone", metavar="ZONE", help="Of its times. Default: this machine's.")
@click.option("--dates", type=click.Choice(["day-first", "month-first"]), help="If in doubt.")
@click.option("--decimal", type=click.Choice(["point", "comma"]), help="If in doubt.")
@options.as_json
def import_history(
    files: tuple[Path, ...],
    timezone: str | None,
    dates: str | None,
    decimal: str | None,
    as_json: bool,
) -> None:
    """Bring in a CodeCarbon or eco2AI history. No run is added twice.

    \b
    Example:
      ecosched import emissions.csv
    """
    from ecosched.cli import session
    from ecosched.data import peers
    from ecosched.errors import InputError
    from ecosched.formats.tables.hints import FileHints
    from ecosched.formats.times import local_zone
    from ecosched.reports.render.terminal import paragraph
    from ecosched.reports.sections.wording import counted
    from ecosched.scheduler.accounting import imports

    try:
        zone = FileHints(timezone=timezone).zone() or local_zone()
    except InputError as error:
        raise InputError(error.cause.replace("--intensity-", "--"), error.remedy) from None
    histories = [peers.read_history(path, zone, dates, decimal) for path in files]
    runs = [run for found, _ in histories for run in found]
    notes = [note for _, assumed in histories for note in assumed]
    counts = imports.bring_in(session.open_queue(), runs, bool(timezone or dates))
    if as_json:
        return print_json(vars(counts) | {"notes": notes})
    updated = f", updated {counts.updated:,}" * bool(counts.updated)
    known = f"; {counts.known:,} already on record" * bool(counts.known)
    click.echo(f"Imported {counted(counts.added, 'run')}{updated}{known}.")
    for note in notes:
        click.echo(paragraph(note, "Note: ", 2), err=True)
