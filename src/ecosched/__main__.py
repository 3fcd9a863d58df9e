"""The `ecosched` command's entry point."""

import atexit
import gc
import os
import sys
from contextlib import suppress

from ecosched.errors import EcoschedError, check_system


def _drop_users_import_paths() -> None:
    """PYTHONPATH and the working directory are the job's: its click.py must not shadow ours."""
    theirs = {os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep)}
    theirs.add(os.getcwd())
    theirs.discard(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    # A path listed twice is also one of the interpreter's own, which must stay.
    for path in theirs:
        found = [entry for entry in sys.path if os.path.abspath(entry) == path]
        if found and (len(found) > 1 or not path.startswith(os.path.join(sys.prefix, "lib"))):
            sys.path.remove(found[0])


def _undo_locale_coercion() -> None:
    """In the C locale Python exports LC_CTYPE, which jobs would take for their submitter's."""
    if os.environ.get("LC_CTYPE") == "C.UTF-8" and sys.platform == "linux":
        with suppress(OSError), open("/proc/self/environ", "rb") as file:
            given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
            del os.environ["LC_CTYPE"]
            os.environb.update((b"LC_CTYPE", entry.partition(b"=")[2]) for entry in given)


def main() -> None:
    # Importing makes many objects and no garbage; searching them is a fifth of a command's time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        check_system()
        _drop_users_import_paths()
    except EcoschedError as error:
        sys.exit(f"Error: {error}")
    except FileNotFoundError:
        sys.exit("Error: The current directory no longer exists.\nChange to one that does.")
    _undo_locale_coercion()
    for number in range(3):  # a file of ours must not get a closed stream's number
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    sys.stderr = sys.stderr or os.fdopen(2, "w")
    if sys.argv[1:2] == ["run"]:  # so that the job starts sooner
        from ecosched.system.workers import warm_up

        warm_up("tracker.supervisor", stdin=True)
    from ecosched.cli import cli

    cli(prog_name="ecosched")


def cancel_in_background() -> None:
    """Snakemake takes a program with no arguments of its own, and kills it after two seconds."""
    if not os.fork():
        os.setsid()
        sys.argv[1:1] = ["cancel"]
        main()


if __name__ == "__main__":
    main()
