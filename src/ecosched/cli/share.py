"""`share`."""

import click

from ecosched.cli import console
from ecosched.reports.render import listings
from ecosched.reports.render.documents import reservation_document
from ecosched.reports.render.terminal import paragraph


@click.command()
@click.argument("action", type=click.Choice(["on", "off", "status"]), default="status")
@console.as_json
def share(action: str, as_json: bool) -> None:
    """Plan around this machine's other users.

    Each of you runs `share on` once. They then see when you need how many CPUs,
    GPUs and gigabytes, and nothing else. ECOSCHED_SHARED names another folder.

    \b
    Example:
      ecosched share on
    """
    session = console.session()
    if action != "status":
        session.share(action == "on")
    sharing = session.backends.local.sharing
    folder, (others, warnings) = sharing.folder, sharing.others()
    if as_json:
        standing = {"sharing": bool(folder), "folder": folder and str(folder)}
        listed = list(map(reservation_document, others))
        return console.print_json(standing | {"others": listed, "warnings": warnings})
    if not folder:
        return click.echo("Sharing is off. `ecosched share on` turns it on.")
    click.echo(paragraph(f"Sharing is on, through {folder}"))
    click.echo(listings.reservations(others) if others else "Nobody else has reserved anything.")
    console.warn(warnings)
