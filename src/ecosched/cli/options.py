"""Options that several commands share."""

import json
from typing import Any

import click

from ecosched.cli import grid_options
from ecosched.cli.decorating import together

JOB_ID = click.IntRange(min=0)
JOB_ID.name = "job id"
# Everything after the script is the job's.
ENDS_AT_COMMAND = {"allow_interspersed_args": False}


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
deadline = click.option(
    "--deadline",
    metavar="WHEN",
    help="Finish by: 12h, 09:00, 'tomorrow 9am' or ISO 8601. Default: 24 h of slack.",
)
now = click.option("--now", is_flag=True, help="Do not wait for a clean window.")
epochs = click.option(
    "--epochs", type=click.IntRange(1, 10**12), metavar="N", help="Total epochs, if not seen."
)
duration = click.option(
    "--duration", metavar="D", help="How long it runs, such as 2h. Skips the pilot."
)

budgets = together(
    click.option("--max-co2", metavar="MASS", help="Refuse or stop it past this, such as 500g."),
    click.option("--max-energy", metavar="ENERGY", help="The same for energy, such as 2kWh."),
)

job = together(
    grid_options.declare,
    click.option("--name", metavar="TEXT", help="A name for the job. Default: its script's."),
    click.option("--project", metavar="TEXT", help="What to file it under in reports."),
    click.option("--cpus", type=click.IntRange(1, 10**9), metavar="N", help="CPUs to reserve."),
    click.option("--gpus", type=click.IntRange(0, 10**9), metavar="N", help="GPUs to reserve."),
    click.option("--pue", metavar="X", help="The building's overhead factor. Default: 1."),
    epochs,
    click.option(
        "--steps", type=click.IntRange(1, 10**12), metavar="N", help="Total steps, if not seen."
    ),
    click.option(
        "--progress",
        metavar="PATTERN",
        help=r"A regex for its progress lines, such as 'tree (\d+) of (\d+)'.",
    ),
    click.option("--no-hook", is_flag=True, help="Put no progress hook into Python jobs."),
    budgets,
    as_json,
)

planning = together(
    deadline,
    click.option("--not-before", metavar="WHEN", help="The earliest start."),
    now,
    click.option("--min-saving", metavar="PCT", help="Wait only to save this much. Default: 2."),
    duration,
    click.option("--power", metavar="WATTS", help="Its mean power, before PUE."),
    click.option("--pilot-time", metavar="D", help="The longest that the pilot may run."),
    click.option("--pilot", is_flag=True, help="Pilot it even if it has run before."),
    click.option("--memory", metavar="SIZE", help="Memory to reserve, such as 16GB."),
    click.option(
        "--after", type=JOB_ID, multiple=True, metavar="ID", help="Once that job has succeeded."
    ),
    click.option("--pausable", is_flag=True, help="Freeze it through the dirtier hours."),
    click.option(
        "--checkpoint-signal",
        metavar="SIGNAL",
        help="Pause it instead by this signal, on which it saves and exits, and a later restart.",
    ),
    click.option("--checkpoint-grace", metavar="D", help="Its time to do so. Default: 5m."),
    click.option("--restart-cost", metavar="D", help="The time that a restart loses. Default: 2m."),
)

slurm_option = click.option(
    "--slurm-option",
    "slurm_options",
    multiple=True,
    metavar="OPTION",
    help="One more for sbatch, such as --slurm-option=--time=4:00:00.",
)
site = click.option(
    "--site", multiple=True, metavar="NAME", help="Where it may run. Repeat it to have us choose."
)
sites = together(
    site,
    click.option("--env", multiple=True, metavar="NAME[=VALUE]", help="A variable to send along."),
    click.option("--nodes", type=click.IntRange(1, 10**6), metavar="N", help="Slurm nodes to use."),
    slurm_option,
    click.option("--pilot-each", is_flag=True, help="Pilot it on every site, not just the first."),
)
