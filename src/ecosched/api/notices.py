"""What a user is told just before a job is queued."""

from collections.abc import Iterator, Sequence

from ecosched.formats import units
from ecosched.reports.sections.labels import id_ranges
from ecosched.scheduler.jobs.job import Job, Kind
from ecosched.scheduler.jobs.records import LOCAL
from ecosched.scheduler.jobs.store import Store


def what_will_happen(job: Job) -> Iterator[str]:
    if size_bytes := max((offer.send_bytes for offer in job.siting.offers), default=0):
        yield f"The files to send come to {units.size(size_bytes)}."
    if job.spec.snapshot:
        yield "Snapshot: it runs in a copy of this folder, and what it writes is brought here."
    if not (pilot := job.captured.pilot):
        return
    if job.site != LOCAL:
        how = (
            f"it runs on {job.site}, over a throwaway view of the working directory. Other "
            "files there, such as a hard-coded checkpoint path, may NOT be protected."
        )
    elif pilot.isolation == "overlay":
        how = "what it writes to your files is discarded; download caches are kept."
    elif pilot.confined:
        how = "it runs on a copy of your files, and may write nowhere else but download caches."
    else:
        how = (
            "without user namespaces or Landlock it runs on a copy (up to "
            f"{units.size(pilot.copy_limit_bytes)}) of the working directory and the paths in "
            "the arguments. Your other files, such as a hard-coded checkpoint path, are NOT "
            "protected."
        )
    twice = "Effects outside files (uploads, database writes) will happen twice."
    yield f"Pilot: {how}\n{twice}"


def likely_slips(store: Store, jobs: Sequence[Job]) -> Iterator[str]:
    if jobs[0].kind == Kind.ESTIMATE:
        return
    commands, here = {job.spec.command for job in jobs}, jobs[0].captured.directory
    alike = (job for job in store.jobs(False) if job.spec.command in commands)
    if ids := [j.id for j in alike if j.captured.directory == here and not j.started_at]:
        which = f"job{'s' * (len(ids) > 1)} {id_ranges(ids)}"
        yield f"Note: The same command is already waiting, as {which}. This is queued as well."
    after = jobs[0].spec.after
    if len(after) == 1 and (points := store.get(after[0]).sweep_ids)[1:]:
        yield f"Note: It waits for one point. For the sweep, give --after {id_ranges(points)}."
