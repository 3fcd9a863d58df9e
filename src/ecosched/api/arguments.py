"""Commands and variables as a Python caller may give them, turned into text."""

import os
import shlex
from collections.abc import Mapping, Sequence

from ecosched.errors import InputError
from ecosched.tracker.launch import Surroundings

Folder = str | os.PathLike[str]
Command = Folder | Sequence[object]
Variables = Mapping[str, object] | Sequence[str]


def as_argument(value: object) -> str:
    text = os.fsdecode(value) if isinstance(value, os.PathLike | bytes) else str(value)
    if "\0" in text:
        raise InputError("A command or a variable cannot hold a NUL character.", "Take it out.")
    return text


def words_of(command: Command, around: Surroundings) -> list[str]:
    if isinstance(command, str) and not os.path.isfile(around.path(command)):
        try:
            command = shlex.split(command)
        except ValueError as error:
            raise InputError(f"The command cannot be read: {error}.", "Give a list.") from None
    return list(map(as_argument, [command] if isinstance(command, str | os.PathLike) else command))


def variables_of(env: Variables) -> dict[str, str]:
    if isinstance(env, Mapping):
        return {as_argument(name): as_argument(value) for name, value in env.items()}
    entries = [
        as_argument(text).partition("=") for text in ([env] if isinstance(env, str) else env)
    ]
    for name, is_given, _ in entries:
        if not is_given and name.isidentifier() and name not in os.environ:
            raise InputError(f"--env: {name} is not set.", "Export it, or give NAME=VALUE.")
    return {name: value if sign else os.environ.get(name, "") for name, sign, value in entries}
