"""`clean`."""

import time

import click

from ecosched.cli import options
from ecosched.cli.options import print_json


@click.command()
@click.option("--older-than", default="30d", metavar="D", help="Since they ended. Default: 30d.")
@click.option("--all", "however_recent", is_flag=True, help="Every finished job.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@options.as_json
def clean(older_than: str, however_recent: bool, dry_run: bool, as_json: bool) -> None:
    """Remove old jobs' logs, samples and saved environments.

    Their figures stay. They can no longer be retried, or priced again.

    \b
    Example:
      ecosched clean --older-than 7d
    """
    from ecosched.cli import session
    from ecosched.formats import times, units
    from ecosched.reports.render.terminal import paragraph
    from ecosched.scheduler.daemon import cleaning

    age_s = 0.0 if however_recent else times.parse_duration(older_than, "--older-than")
    queue, now = session.open_queue(), time.time()
    cleaned = cleaning.clean(queue, now - age_s, now, dry_run)
    count, size = len(cleaned.job_ids), units.size(cleaned.freed_bytes)
    if as_json:
        print_json(
            {"jobs": cleaned.job_ids, "freed_bytes": cleaned.freed_bytes, "dry_run": dry_run}
        )
    elif count or cleaned.freed_bytes:
        verb = "Would free" if dry_run else "Freed"
        click.echo(f"{verb} {size} from {count} job{'s' * (count != 1)}. Their figures stay.")
    else:
        hint = f" from jobs that ended over {older_than} ago; --all takes any finished job"
        click.echo(paragraph(f"Nothing to remove{hint * (not however_recent)}."))
