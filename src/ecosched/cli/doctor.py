"""`doctor`."""

import click

from ecosched.cli import options
from ecosched.cli.options import print_json
from ecosched.cli.setup import revive_quietly


@click.command()
@options.as_json
def doctor(as_json: bool) -> None:
    """Show what this machine can meter, and how to do better.

    \b
    Example:
      ecosched doctor
    """
    from ecosched.api import checkup
    from ecosched.reports.render.checkup import checkup_text

    revive_quietly()
    findings = checkup.examine()
    if as_json:
        print_json(findings)
    else:
        click.echo(checkup_text(findings))
