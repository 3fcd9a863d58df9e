"""Keeping a copy of a site's run folder here, so that logs and reports read as a local run's."""

import base64

from ecosched.errors import EcoschedError
from ecosched.scheduler.backends import transfer
from ecosched.scheduler.backends.sites import Site
from ecosched.scheduler.backends.transport import Message
from ecosched.scheduler.daemon.queue import Queue
from ecosched.scheduler.jobs.job import Job, State
from ecosched.scheduler.jobs.moves import siting_of
from ecosched.system import atomic
from ecosched.tracker.records import RunSpec
from ecosched.tracker.run.folder import RunDir


def mirror_of(queue: Queue, job: Job) -> RunDir:
    kind = "pilot" if job.state == State.PILOTING else "run"
    return queue.folder(job).run(f"{kind}-{job.attempt}")


def sizes(queue: Queue, job: Job) -> dict[str, int]:
    run = mirror_of(queue, job)
    logs = (run.samples_file, run.epochs_file, run.output, run.errors)
    return {path.name: path.stat().st_size for path in logs if path.exists()}


def bring_home(queue: Queue, job: Job, site: Site, root: str, news: Message) -> None:
    """Adds to the news what fetching the results took, and its warnings."""
    run, handover = mirror_of(queue, job), siting_of(job).handover
    assert handover
    if "logs" not in news:
        return
    if not run.spec_file.exists():  # it marks a run folder, for `clean`
        run.write_spec(RunSpec("", progress=job.request.progress))
    for path in (run.meters_file, run.progress_file):
        if note := news["notes"].get(path.name):
            atomic.write_json(path, note, durable=False)
    for path in (run.samples_file, run.epochs_file, run.output, run.errors):
        if added := news["logs"].get(path.name):
            with open(path, "ab", opener=atomic.private_opener) as file:
                file.write(base64.b64decode(added))
    if not news.get("written"):
        return
    staging = atomic.make_private_dir(queue.folder(job).path / f"results{job.attempt}")
    work, news["warnings"] = f"{root}/work/{handover.name}", []
    try:
        news["fetched_bytes"] = transfer.fetch(site, work, news["written"], staging)
        news["keep"] = not all(
            (staging / name).is_symlink() or (staging / name).exists() for name in news["written"]
        )
        cause = "links that lead out of the folder stay behind"
    except transfer.Incomplete as error:
        news["keep"], cause = True, error.cause
    except EcoschedError as error:  # the next visit tries again
        trouble = f"It has ended, but its results are not back yet: {error.cause}"
        return news.update(stage="running", trouble=trouble)
    if news["keep"]:
        news["warnings"] = [f"Not all results came back ({cause}). See {work} on {site.name}."]
    news["warnings"] += transfer.place(staging, job.request.directory, handover.files_as_of)
