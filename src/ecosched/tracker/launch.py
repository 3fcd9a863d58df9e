"""How a job is started: what the user typed, in the surroundings they typed it in."""

import difflib
import os
import re
import resource
import shlex
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ecosched.errors import InputError
from ecosched.system import atomic
from ecosched.tracker.progress.hook_folder import without_hook

_INTERPRETERS = {
    ".py": ("python3", "python"),
    ".sh": ("bash", "sh"),
    ".r": ("Rscript",),
    ".jl": ("julia",),
    ".js": ("node",),
    ".pl": ("perl",),
    ".rb": ("ruby",),
}
_INTERPRETER_NAME = re.compile(r"python[\d.]*|bash|sh|Rscript|julia|node|perl|ruby")


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    directory: str
    environment: dict[str, str]
    script: str | None = None
    umask: int = 0o022
    open_files: int | None = None
    cpu_ids: list[int] | None = None

    def save(self, path: Path) -> None:
        atomic.write_json(path, asdict(self))

    @classmethod
    def load(cls, path: Path) -> "Launch | None":
        stored = atomic.read_json(path)
        return cls(**stored) if stored else None

    def apply_limits(self) -> None:
        """Call in the job's own process, which would otherwise inherit the daemon's."""
        os.umask(self.umask)
        if self.open_files:
            with suppress(ValueError, OSError):
                hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
                resource.setrlimit(resource.RLIMIT_NOFILE, (self.open_files, hard))
        if self.cpu_ids:
            with suppress(OSError):
                os.sched_setaffinity(0, self.cpu_ids)


def capture(command: list[str]) -> Launch:
    """Resolve a command as this process's shell would, failing now rather than at night."""
    argv = _resolve(command)
    umask = os.umask(0o077)
    os.umask(umask)
    return Launch(
        argv,
        os.getcwd(),
        without_hook(dict(os.environ)),
        _script(argv),
        umask,
        resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None,
    )


def names_a_script(word: str) -> bool:
    return Path(word).suffix.lower() in _INTERPRETERS


def _resolve(command: list[str]) -> list[str]:
    first, *rest = command
    program = shutil.which(first)
    interpreters = _INTERPRETERS.get(Path(first).suffix.lower())
    # A bare word is a command first; a bare script name is the file here first.
    if program and "/" not in first and not (interpreters and os.path.isfile(first)):
        return [_absolute(program), *rest]
    if not os.path.isfile(first):
        raise not_found(first)
    shebang = shebang_of(first)
    executable = os.access(first, os.X_OK)
    if interpreters and not (shebang and executable and "/" in first):
        return [_on_path(interpreters, first), *command]
    if executable:
        return [_absolute(first), *rest]
    if shebang:
        return [*shebang, *command]
    raise InputError(
        f"{first} is not executable, and its kind is unknown.",
        f"Put its interpreter before it, or run: chmod +x {shlex.quote(first)}",
    )


def _absolute(path: str) -> str:
    # Links stay unresolved: a virtual environment's python is one.
    return str(Path(path).absolute())


def shebang_of(path: str) -> list[str]:
    with suppress(OSError), open(path, "rb") as file:
        if file.read(2) == b"#!":
            return os.fsdecode(file.readline(512)).strip().split(maxsplit=1)
    return []


def _on_path(names: tuple[str, ...], script: str) -> str:
    for directory in os.get_exec_path():
        for name in names:
            if found := shutil.which(name, path=directory or "."):
                return _absolute(found)
    raise InputError(
        f"{script} needs {names[0]}, which is not on your PATH.",
        "Activate the job's environment, or put the interpreter's path before the script.",
    )


def not_found(name: str) -> InputError:
    if os.path.isdir(name):
        return InputError(f"{name} is a folder.", "Name the script or command to run.")
    if " " in name and shutil.which(name.split(" ")[0]):
        return InputError(
            f"There is no script or command named {name!r}.",
            "Leave out the quotes, or use a shell: sh -c '...'",
        )
    folder, near = os.path.dirname(name), []
    with suppress(OSError):
        near = difflib.get_close_matches(os.path.basename(name), os.listdir(folder or "."), 1)
    return InputError(
        f"Cannot find the script or command {name!r} in {os.getcwd()} or on your PATH.",
        f"Did you mean {os.path.join(folder, near[0])}?" if near else "Check its name and folder.",
    )


def _script(argv: list[str]) -> str | None:
    """The file that holds the job's code, where one can be told."""
    if _INTERPRETER_NAME.fullmatch(os.path.basename(argv[0])):
        operand = next((arg for arg in argv[1:] if arg not in ("-u", "-O", "-B", "-I")), "-")
        if not operand.startswith("-"):
            if not os.path.exists(operand):
                raise not_found(operand)
            return os.path.realpath(operand) if os.path.isfile(operand) else None
    if os.path.basename(os.path.dirname(argv[0])) not in ("bin", "shims") and shebang_of(argv[0]):
        return os.path.realpath(argv[0])
    named = (a for a in argv[1:] if names_a_script(a) and os.path.isfile(a))
    return next(map(os.path.realpath, named), None)
