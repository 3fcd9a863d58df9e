"""`import`."""

from pathlib import Path
from typing import Any

import click

from ecosched.api import importing
from ecosched.api.importing import ImportSpec
from ecosched.cli import console
from ecosched.formats.options import built, declared
from ecosched.formats.units import counted

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("import")
@click.argument("files", type=_FILE, nargs=-1, required=True, metavar="FILE...")
@console.options(ImportSpec, only=declared(ImportSpec).keys() - {"service", "offline"})
@console.as_json
def import_(files: tuple[Path, ...], as_json: bool, **given: Any) -> None:
    """Bring in runs from CodeCarbon, eco2AI, sacct or report --csv.

    No run is added twice. --region, --intensity and --pue price the jobs from sacct.

    \b
    Example:
      ecosched import emissions.csv
    """
    counts, notes = importing.bring_in(console.session(), files, built(ImportSpec, given))
    if as_json:
        return console.print_json(vars(counts) | {"notes": notes})
    updated = f", updated {counts.updated:,}" * bool(counts.updated)
    known = f"; {counts.known:,} already on record" * bool(counts.known)
    click.echo(f"Imported {counted(counts.added, 'run')}{updated}{known}.")
    console.warn([], notes)
