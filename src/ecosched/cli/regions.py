"""`regions`."""

import click

from ecosched.cli import options
from ecosched.cli.options import print_json
from ecosched.cli.setup import revive_quietly


@click.command()
@click.argument("query", required=False)
@options.as_json
def regions(query: str | None, as_json: bool) -> None:
    """List or search the bundled regions.

    \b
    Example:
      ecosched regions california
    """
    from ecosched.data import regions as known
    from ecosched.reports import layout

    revive_quietly()
    found = known.search(query or "")
    if as_json:
        keys = ("code", "name", "g_per_kwh", "hourly")
        print_json({"regions": [{key: getattr(region, key) for key in keys} for region in found]})
    elif found:
        rows = [[r.code, r.name, f"{r.g_per_kwh:.0f}", "yes" if r.hourly else "no"] for r in found]
        click.echo(layout.table(["Code", "Name", "g/kWh", "By hour"], rows, may_wrap=1))
    else:
        click.echo("No region matches. `ecosched regions` lists them all.")
