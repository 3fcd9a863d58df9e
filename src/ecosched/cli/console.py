"""What all commands share: their client, their common options, and how they print."""

import json
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import click

from ecosched.api.client import Client
from ecosched.api.handles import Job, Jobs
from ecosched.api.session import Notice, PilotProgress, Session
from ecosched.cli import WANTS_JSON
from ecosched.errors import EcoschedError, InputError
from ecosched.formats.options import declared
from ecosched.reports.figures.selection import Selection
from ecosched.reports.render import documents
from ecosched.reports.render.terminal import paragraph, remarks

if TYPE_CHECKING:
    from rich.progress import Progress

_Command = TypeVar("_Command", bound=Callable[..., Any])

JOB_ID = click.IntRange(min=0)
JOB_ID.name = "job id"
job_id = click.argument("job_id", type=JOB_ID, metavar="ID")
job_ids = click.argument("job_ids", nargs=-1, metavar="[ID]...")


def _note_json(context: click.Context, _: click.Parameter, wanted: bool) -> bool:
    context.meta[WANTS_JSON] = wanted or context.meta.get(WANTS_JSON)
    return wanted


as_json = click.option(
    "--json",
    "as_json",
    is_flag=True,
    is_eager=True,
    callback=_note_json,
    help="Print one JSON document.",
)


def options(
    kind: type, command: str | None = None, only: Collection[str] = ()
) -> Callable[[_Command], _Command]:
    """Those that a dataclass declares, passed on as typed."""

    def apply(function: _Command) -> _Command:
        for keyword, one in reversed(declared(kind, command).items()):
            if not only or keyword in only:
                how: dict[str, Any] = {"multiple": one.many} if one.parse else {"is_flag": True}
                declare = click.option(one.flag, keyword, metavar=one.metavar, help=one.help, **how)
                function = declare(function)
        return function

    return apply


_FILTERS = ("sweep", "project", "name")
filters = options(Selection, only=_FILTERS)


def chosen(ids: Sequence[str], given: dict[str, Any]) -> Jobs:
    """The jobs that a command is to act on. Its filters are taken out of `given`."""
    asked = {keyword: value for keyword in _FILTERS if (value := given.pop(keyword))}
    if not (ids or asked):
        raise click.UsageError("Missing argument 'ID'. Give ids, --sweep, --project or --name.")
    if not (jobs := client().select(*ids, **asked)):
        raise InputError("No jobs match.", "`ecosched queue --all` lists them.")
    return jobs


def _pilot_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = "Piloting", BarColumn(30), TimeElapsedColumn(), TextColumn("{task.description}")
    bar = Progress(
        *columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4
    )
    bar.add_task("", total=1.0)
    bar.start()
    return bar


_bars: "list[Progress]" = []


def _hear(event: Notice | PilotProgress) -> None:
    if isinstance(event, PilotProgress):
        bar = _bars.pop() if _bars else _pilot_bar()
        bar.update(bar.task_ids[0], completed=event.share_done, description=event.text)
        if event.share_done == 1:
            bar.stop()
        else:
            _bars.append(bar)
    elif event.kind == "warning":
        warn([event.text])
    else:
        click.echo(paragraph(event.text), err=True)


def client() -> Client:
    made: Client = click.get_current_context().meta.setdefault(__name__, Client(progress=_hear))
    return made


def session(needs_queue: bool = True) -> Session:
    """With the queue set going again. Commands that can do without it must not fail with it."""
    with suppress(*(() if needs_queue else (EcoschedError, OSError))):
        client().session().revive()
    return client().session()


def raw_stdout() -> BinaryIO:
    if not sys.stdout:
        raise EcoschedError("Standard output is closed.", "To drop the output, use >/dev/null.")
    sys.stdout.flush()
    return sys.stdout.buffer


def warn(warnings: Sequence[str], notes: Sequence[str] = ()) -> None:
    for line in remarks(warnings, notes):
        click.echo(line, err=True)


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


def print_job(job: Job, as_json: bool, text: str) -> None:
    print_json(documents.job_document(job.view())) if as_json else click.echo(text)


def print_jobs(jobs: Sequence[Job], **more: object) -> None:
    print_json({"jobs": [documents.job_document(job.view()) for job in jobs], **more})
