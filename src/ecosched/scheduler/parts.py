"""A job that is stopped and restarted runs in parts, each in a run folder: run-1, run-1.2, ..."""

from ecosched.tracker.rundir import RunDir


def following(name: str) -> str:
    first, _, number = name.partition(".")
    return f"{first}.{int(number or 1) + 1}"


def up_to(run: RunDir) -> list[RunDir]:
    first, _, number = run.path.name.partition(".")
    names = [first, *(f"{first}.{n}" for n in range(2, int(number or 1) + 1))]
    return [RunDir(run.path.with_name(name)) for name in names]


def worked_s(run: RunDir) -> float:
    """In this part and those before it, without the pauses."""
    return sum(last.active_s for part in up_to(run) if (last := part.last_sample()))
