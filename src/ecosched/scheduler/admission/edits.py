"""Noticing that a job's files were edited while it waited."""

import glob
import hashlib
import os

from ecosched.tracker.launch import Launch
from ecosched.tracker.workspace.paths import argument_paths

_LARGEST_BYTES = 2_000_000
_MOST_MODULES = 200
_SETTINGS = (".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".gin", ".py", ".sh")


def _digest(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read(_LARGEST_BYTES)).hexdigest()[:16]
    except OSError:
        return None


def digests(launch: Launch) -> dict[str, str]:
    """Of the script, the modules beside it and the settings files that its arguments name."""
    paths = [p for p in argument_paths(launch) if p.endswith(_SETTINGS)]
    if launch.script:
        beside = glob.glob(os.path.join(glob.escape(os.path.dirname(launch.script)), "*.py"))
        paths += [launch.script, *sorted(beside)[:_MOST_MODULES]]
    return {path: digest for path in paths if os.path.isfile(path) and (digest := _digest(path))}


def warnings(at_submission: dict[str, str]) -> list[str]:
    edited = [os.path.basename(p) for p, digest in at_submission.items() if _digest(p) != digest]
    if not edited:
        return []
    return [
        f"Edited after submission: {', '.join(edited[:5])}{' and more' if edited[5:] else ''}. "
        "A job runs its files as they are when it starts, unless submitted with --snapshot."
    ]
