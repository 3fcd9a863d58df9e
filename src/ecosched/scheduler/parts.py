"""A job that is stopped and restarted runs in parts, each in a run folder: run-1, run-1.2, ..."""

from ecosched.tracker.rundir import RunDir


def following(name: str) -> str:
    first, _, number = name.partition(".")
    return f"{first}.{int(number or 1) + 1}"


def of(run: RunDir) -> list[RunDir]:
    """All the parts of the run that this is one of."""
    found = [RunDir(run.path.with_name(run.path.name.partition(".")[0]))]
    while (path := run.path.with_name(following(found[-1].path.name))).exists():
        found.append(RunDir(path))
    return found


def worked_s(run: RunDir) -> float:
    """In all its parts, without the pauses."""
    return sum(last.active_s for part in of(run) if (last := part.last_sample()))
