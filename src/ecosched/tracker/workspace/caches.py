"""The places outside its view where a pilot really writes, and clearing up after it there."""

import fcntl
import os
import re
from collections.abc import Collection
from contextlib import suppress

from ecosched.system.atomic import remove_tree
from ecosched.tracker.workspace import paths

SHARED_MEMORY = "/dev/shm"
_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRANSFORMERS_CACHE", "TORCH_HOME"),
    *("KERAS_HOME", "TFDS_DATA_DIR", "NLTK_DATA", "SCIKIT_LEARN_DATA", "TORCH_EXTENSIONS_DIR"),
    *("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR"),
)
_IN_HOME = (
    *(".keras", "tensorflow_datasets", "nltk_data", "scikit_learn_data"),
    *(".nv", ".triton", ".cupy"),
)
_LOCK = re.compile(r"(^|[._-])(lock|lck|pid)(file)?$|^\.?lock[._-]", re.IGNORECASE)
_LARGEST_LOCK_BYTES = 1000  # a package manager's `.lock` is no lock


def home_of(environment: dict[str, str]) -> str:
    return os.path.realpath(environment.get("HOME") or os.path.expanduser("~"))


def download_caches(
    environment: dict[str, str], protected: list[str]
) -> tuple[list[str], list[str]]:
    """The caches to leave writable, so nothing downloads twice, and those made just now."""
    home = home_of(environment)
    named = [environment.get("XDG_CACHE_HOME") or f"{home}/.cache"]
    named += [environment[name] for name in _VARIABLES if name in environment]
    caches, made = [], []
    for text in (*named, *(f"{home}/{name}" for name in _IN_HOME)):
        path = os.path.realpath(text)
        too_wide = paths.is_within(home, path) or path in ("/tmp", "/var/tmp", SHARED_MEMORY)
        if too_wide or not os.path.isabs(text) or paths.within_any(path, protected):
            continue
        if text in named:
            with suppress(OSError):
                os.mkdir(path)
                made.append(path)
        if os.path.isdir(path):
            caches.append(path)
    return caches, made


def is_lock(path: str) -> bool:
    small = os.path.isdir(path) or os.lstat(path).st_size <= _LARGEST_LOCK_BYTES
    return small and bool(_LOCK.search(os.path.basename(path)))


def clear_up(made: Collection[str], unfinished: Collection[str], caches: list[str]) -> None:
    """Of what the pilot made, only finished downloads stay."""
    for path in sorted(made, reverse=True):
        with suppress(OSError):
            resumable = path.endswith(".incomplete")  # Hugging Face's
            goes = (path in unfinished and not resumable) or not paths.within_any(path, caches)
            if os.path.isdir(path) and not os.path.islink(path):
                remove_tree(path) if is_lock(path) else os.rmdir(path)
            elif goes or is_lock(path):
                _unlink_unless_held(path)


def _unlink_unless_held(path: str) -> None:
    """Another program may have been waiting for a kernel lock on it."""
    if os.path.islink(path) or not os.path.isfile(path):
        return os.unlink(path)
    with open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.unlink(path)
