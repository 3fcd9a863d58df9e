"""How a job is started: what the user typed, in the surroundings they typed it in."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ecosched.errors import InputError
from ecosched.system import atomic
from ecosched.tracker import notebooks
from ecosched.tracker.inheritance import Inheritance
from ecosched.tracker.progress.hook_folder import without_hook
from ecosched.tracker.records import from_stored

_INTERPRETERS = {
    ".py": ("python3", "python"),
    ".ipynb": ("python3", "python"),
    ".sh": ("bash", "sh"),
    ".r": ("Rscript",),
    ".jl": ("julia",),
    ".js": ("node",),
    ".pl": ("perl",),
    ".rb": ("ruby",),
}
_SCRIPT_BYTES = 1_000_000
_INTERPRETER_NAME = re.compile(r"python[\d.]*|bash|sh|Rscript|julia|node|perl|ruby")


@dataclass(frozen=True)
class Launch(Inheritance):
    argv: list[str]
    directory: str
    environment: dict[str, str]
    script: str | None = None
    has_stdin: bool = False  # kept in `stdin_beside` the file that holds this

    def save(self, path: Path) -> None:
        atomic.write_json(path, asdict(self))

    @classmethod
    def load(cls, path: Path) -> "Launch | None":
        return from_stored(cls, atomic.read_json(path) or None)

    def text(self) -> str:
        """The command, and then its script, for a look at what the job means to do."""
        script = ""
        with suppress(OSError), open(self.script or "", errors="replace") as file:
            script = file.read(_SCRIPT_BYTES)
        return f"{' '.join(self.argv)}\n{script}"


def stdin_beside(launch_file: Path) -> Path:
    return launch_file.with_name("stdin")


@dataclass(frozen=True)
class Surroundings:
    """Where a command was given: all that its job inherits."""

    directory: str
    environment: dict[str, str] = field(repr=False)
    inheritance: Inheritance = field(default_factory=Inheritance)

    @classmethod
    def capture(
        cls, cwd: str | os.PathLike[str] | None = None, env: Mapping[str, str] | None = None
    ) -> "Surroundings":
        """This process's, in another directory or with more variables if those are given."""
        directory = os.getcwd() if cwd is None else os.path.realpath(os.path.expanduser(cwd))
        if not os.path.isdir(directory):
            raise InputError(f"{directory} is not a folder.", "Give the one to run the job in.")
        moved = {} if cwd is None else {"PWD": directory}
        environment = without_hook({**os.environ, **moved, **(env or {})})
        return cls(directory, environment, Inheritance.of_this_process())

    def launch(self, command: Sequence[str]) -> Launch:
        """Resolve a command as a shell here would, failing now rather than at night."""
        argv = self._resolve(list(command))
        script, inherited = self._script(argv), vars(self.inheritance)
        return Launch(argv, self.directory, self.environment, script, **inherited)

    def unresolved(self, command: Sequence[str]) -> Launch:
        """For a job that another machine will resolve."""
        files = map(os.path.realpath, filter(os.path.isfile, map(self.path, command[:2])))
        return Launch(list(command), self.directory, self.environment, next(files, None))

    def path(self, name: str) -> str:
        # Links stay unresolved: a virtual environment's python is one.
        return str(Path(self.directory, name))

    def _which(self, *names: str) -> str | None:
        folders = map(self.path, os.get_exec_path(self.environment))
        return next(filter(None, (shutil.which(n, path=f) for f in folders for n in names)), None)

    def _resolve(self, command: list[str]) -> list[str]:
        first, *rest = command
        path, interpreters = self.path(first), _INTERPRETERS.get(Path(first).suffix.lower())
        # A bare word is a command first; a bare script name is the file here first.
        is_word = "/" not in first and not (interpreters and os.path.isfile(path))
        if is_word and (program := self._which(first)):
            return [program, *rest]
        if not os.path.isfile(path):
            raise self.not_found(first)
        if first.endswith(".ipynb") and (runner := notebooks.command(command, self._which)):
            return runner
        shebang, executable = shebang_of(path), os.access(path, os.X_OK)
        if interpreters and not (shebang and executable and "/" in first):
            if not (program := self._which(*interpreters)):
                raise InputError(
                    f"{first} needs {interpreters[0]}, which is not on your PATH.",
                    "Activate the job's environment, or put the interpreter's path before the "
                    "script.",
                )
            return [program, *command]
        if executable:
            return [path, *rest]
        if shebang:
            return [*shebang, *command]
        raise InputError(
            f"{first} is not executable, and its kind is unknown.",
            f"Put its interpreter before it, or run: chmod +x {shlex.quote(first)}",
        )

    def not_found(self, name: str) -> InputError:
        import difflib

        if os.path.isdir(self.path(name)):
            return InputError(f"{name} is a folder.", "Name the script or command to run.")
        if " " in name and self._which(name.split(" ")[0]):
            return InputError(
                f"There is no script or command named {name!r}.",
                "Leave out the quotes, or use a shell: sh -c '...'",
            )
        (folder, base), near = os.path.split(name), []
        with suppress(OSError):
            near = difflib.get_close_matches(base, os.listdir(self.path(folder)), 1)
        return InputError(
            f"Cannot find the script or command {name!r} in {self.directory} or on your PATH.",
            f"Did you mean {Path(folder, near[0])}?" if near else "Check its name and folder.",
        )

    def _script(self, argv: list[str]) -> str | None:
        """The file that holds the job's code, where one can be told."""
        if _INTERPRETER_NAME.fullmatch(os.path.basename(argv[0])):
            operand = next((arg for arg in argv[1:] if arg not in ("-u", "-O", "-B", "-I")), "-")
            if not operand.startswith("-"):
                if not os.path.exists(path := self.path(operand)):
                    raise self.not_found(operand)
                return os.path.realpath(path) if os.path.isfile(path) else None
        installed = os.path.basename(os.path.dirname(argv[0])) in ("bin", "shims")
        if not installed and shebang_of(argv[0]):
            return os.path.realpath(argv[0])
        named = filter(os.path.isfile, map(self.path, filter(names_a_script, argv[1:])))
        return next(map(os.path.realpath, named), None)


def names_a_script(word: str) -> bool:
    return Path(word).suffix.lower() in _INTERPRETERS


def shebang_of(path: str) -> list[str]:
    with suppress(OSError), open(path, "rb") as file:
        if file.read(2) == b"#!":
            return os.fsdecode(file.readline(512)).strip().split(maxsplit=1)
    return []
