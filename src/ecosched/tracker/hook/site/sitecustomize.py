"""Python imports this at start-up, from the PYTHONPATH that the supervisor gives a job.

It only starts a sleeping thread and waits for a training library to be imported, so a brief
process pays next to nothing. It must at least load on a Python too old for the rest.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import os
import sys
import time

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from typing import Any

_SITE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_ecosched_hook"
# A module, and the function in frameworks.py that attaches to it.
_WATCHED = {
    "torch": "pytorch",
    "lightning.pytorch.trainer.call": "lightning",
    "pytorch_lightning.trainer.call": "lightning",
    "transformers.trainer_callback": "trainer",
    "keras.src.callbacks.callback_list": "keras",
    "keras.src.callbacks": "keras",
    "tf_keras.src.callbacks": "keras",
    "tqdm.std": "tqdm",
    "mlflow": "mlflow",
}
_FIRST_LOOK_S = 0.4
# What we import. A file of the user's with such a name would be run in its place.
_NEEDED = (
    "ast collections contextlib copyreg enum functools json keyword linecache math opcode operator "
    "re reprlib token tokenize types typing warnings weakref"
)
_STOP_S = 2.0
# Before gevent or a mock can replace them.
_sleep, _monotonic, _start_thread = time.sleep, time.monotonic, _thread.start_new_thread


def _load(name: str) -> "Any":
    package: Any = type(sys)(_PACKAGE)
    package.__path__ = [os.path.dirname(_SITE)]
    sys.modules.setdefault(_PACKAGE, package)
    return __import__(_PACKAGE + "." + name, fromlist=[name])


class _SideThread:
    """Unknown to `threading`, so the job neither counts it nor waits for it.

    It leaves for each fork, which is unsafe beside a thread, and before the interpreter does.
    """

    def __init__(self) -> None:
        self._begin()

    def _begin(self) -> None:
        self._main, self._began_s = _thread.get_ident(), _monotonic()
        self._due_s, self._looker = self._began_s + _FIRST_LOOK_S, None
        self._forking, self._running, self._stay = (_thread.allocate_lock() for _ in range(3))

    def start(self) -> None:
        if self._running.acquire(False):
            self._stay.acquire(False)
            try:
                _start_thread(self._run, ())
            except RuntimeError:  # at a limit on threads
                self._running.release()

    def _run(self) -> None:
        try:
            self._task = "/proc/self/task/" + str(_thread.get_native_id())
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            while not self._stay.acquire(timeout=max(self._due_s - _monotonic(), 0)):
                looker: Any = self._looker or self._new_looker()
                self._looker, self._due_s = looker, looker.look() + _monotonic()
        except BaseException:  # it would be printed among the job's output
            return
        finally:
            self._running.release()

    def _new_looker(self) -> "Any":
        names = (name + ".py" for name in _NEEDED.split() if name not in sys.modules)
        if any(os.path.exists(os.path.join(sys.path[0], name)) for name in names):
            raise ImportError
        return _load("looker").Looker(self._main, self._began_s)

    def make_way(self) -> None:
        self._forking.acquire(timeout=_STOP_S)  # two threads may fork at once
        self.stop()

    def stop(self) -> None:
        if self._stay.locked():
            self._stay.release()
        if self._running.acquire(timeout=_STOP_S):
            self._running.release()
            give_up_s = _monotonic() + 0.1
            while os.path.exists(getattr(self, "_task", "")) and _monotonic() < give_up_s:
                _sleep(0.0002)

    def go_on(self) -> None:
        self.start()
        if self._forking.locked():
            self._forking.release()

    def start_in_child(self) -> None:
        self._begin()
        if sys._getframe(1).f_code.co_name != "_execute_child":  # which is about to exec
            self.start()


def _watch_the_stack() -> None:
    thread = _SideThread()
    thread.start()
    atexit.register(thread.stop)
    os.register_at_fork(
        before=thread.make_way, after_in_parent=thread.go_on, after_in_child=thread.start_in_child
    )


class _Watcher:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _WATCHED:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec and getattr(spec.loader, "name", None) == name:  # a loader of this module alone
            load = spec.loader.exec_module

            def load_and_attach(module: "Any") -> None:
                load(module)
                try:
                    getattr(_load("frameworks"), _WATCHED[name])(module)
                except Exception:  # a version that we do not know; its output may still do
                    return

            spec.loader.exec_module = load_and_attach
        return spec


def _is_named_by_caller(variable: str) -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    constants = [c if isinstance(c, tuple) else (c,) for c in frame.f_code.co_consts]
    return any(variable in each for each in constants)


def _watch_gpu_choice(folder: str) -> None:
    """A job that sets its own GPUs cannot be given others, and nothing outside it can tell."""
    variable = "CUDA_VISIBLE_DEVICES"
    putenv, inherited = os.putenv, os.environ.get(variable)

    def watched(name: "Any", value: "Any") -> None:
        putenv(name, value)
        if os.fsdecode(name) != variable or not value:
            return
        # A launcher such as accelerate sets every variable again, to what it was.
        if os.fsdecode(value) != inherited or _is_named_by_caller(variable):
            try:
                os.close(os.open(os.path.join(folder, "chose-gpus"), os.O_CREAT, 0o600))
            except OSError:
                return

    os.putenv = watched


def _hand_over() -> None:
    """Run the sitecustomize that this one hides, if there is one."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _SITE]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    if os.environ.get("ECOSCHED_HOOK"):
        sys.meta_path.insert(0, _Watcher())
        _watch_gpu_choice(os.environ["ECOSCHED_HOOK"])
        if sys.hexversion >= 0x03080000 and os.environ.get("LOCAL_RANK", "0") == "0":
            _watch_the_stack()
    _hand_over()
