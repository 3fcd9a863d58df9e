"""Telling a project's code and settings from its data, by name where that is possible."""

import os
import re
from contextlib import suppress

from ecosched.tracker.launch import shebang_of

COPY_PREFIX = ".ecosched-"  # of what we put in a project for the length of a run

_CODE = re.compile(
    r"\.(py[ix]?|pxd|ipynb|sh|bash|zsh|sbatch|slurm|r|rmd|jl|m|[mc]?js|ts|p[lm]|rb|lua|sql|smk|nf|"
    r"c|cc|cpp|h|hpp|cuh?|f|f90|rs|go|java|scala|jar|so|dylib|mk)$|/(make|snake|just|docker)file$",
    re.IGNORECASE,
)
_SETTINGS = re.compile(
    r"\.(ya?ml|toml|ini|cfg|conf|gin|env|jsonnet|properties)$|/\.env\.[^/]*$|"
    # JSON holds data as often as settings.
    r"(conf|cfg|param|setting|option|args)[^/]*\.json$|/(conf|cfg|param|setting)[^/]*/[^/]*\.json$",
    re.IGNORECASE,
)


def is_code(path: str) -> bool:
    """A file with no suffix is code if it can be run, or names an interpreter."""
    if _CODE.search(path):
        return True
    bare = "." not in os.path.basename(path) and os.path.isfile(path)
    return bare and (os.access(path, os.X_OK) or bool(shebang_of(path)))


def is_settings(path: str) -> bool:
    return bool(_SETTINGS.search(path))


def is_mlflow_database(path: str) -> bool:
    """Other programs add to it all the time, and runs logged to a frozen copy would be left out."""
    if not (is_database(path) and os.path.isfile(path)):
        return False
    with suppress(OSError), open(path, "rb") as file:
        return b"experiment_tags" in file.read(1_000_000)
    return False


def settings_among(argv: list[str]) -> list[str]:
    """The values of options such as --config, whatever their suffix."""
    option = r"(?:^|\0)--?(?:c|[\w-]*(?:conf|config|cfg|params|settings)(?:[-_](?:file|path))?)"
    return re.findall(option + r"[=\0]([^\0]+)", "\0".join(argv))


def is_database(path: str) -> bool:
    """SQLite keeps its locks beside the name that it opened, so one must never get a second."""
    return bool(re.search(r"\.(db|sqlite3?)(-wal|-shm|-journal)?$", path))


def is_bytecode(path: str) -> bool:
    return "/__pycache__/" in path + "/"


def is_ours(path: str) -> bool:
    return os.path.basename(path).startswith(COPY_PREFIX)
