"""A batch script's #SBATCH lines."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress

_PREFIX = "#SBATCH"
_HEAD_BYTES = 65536


def read(path: str) -> list[str]:
    """As sbatch does, stop at the first line that is no comment."""
    lines = []
    with suppress(OSError), open(path, errors="surrogateescape", encoding="utf-8-sig") as file:
        for line in file.read(_HEAD_BYTES).split("\n"):
            if line.startswith(_PREFIX):
                lines.append(line)
            elif line.strip() and not line.lstrip().startswith("#"):
                break
    return lines


def line_for(option: str) -> str:
    escaped = re.sub(r'(["\\])', r"\\\1", " ".join(option.splitlines()))
    return f'{_PREFIX} "{escaped}"'


def words(lines: Sequence[str]) -> list[str]:
    found = []
    for line in lines:
        with suppress(ValueError):  # sbatch will have its say about an open quote
            found += shlex.split(line.removeprefix(_PREFIX), comments=True)
    return found


def value(options: Sequence[str], long: str, short: str | None = None) -> str | None:
    """The last that is given for an option."""
    found = None
    for word, following in zip(options, [*options[1:], ""], strict=False):
        if word in (long, short):
            found = following
        elif word.startswith(f"{long}="):
            found = word.partition("=")[2]
        elif short and word.startswith(short):
            found = word[2:]
    return found
