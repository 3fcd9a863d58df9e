"""Following a log."""

from pathlib import Path
from typing import BinaryIO

from ecosched.tracker.run.folder import next_part

_CHUNK_BYTES = 1 << 20


class Tail:
    """Copies what has been added to a log since the last call, through all parts of its run."""

    def __init__(self, path: Path, sink: BinaryIO) -> None:
        self._path, self._sink, self._offset = path, sink, 0

    def copy(self) -> None:
        folder = self._path.parent
        following = folder.with_name(next_part(folder.name))
        moved_on = following.exists()  # first: by then this part has written all it will
        if self._path.exists():
            with open(self._path, "rb") as file:
                file.seek(self._offset)
                while chunk := file.read(_CHUNK_BYTES):
                    self._offset += len(chunk)
                    self._sink.write(chunk)
            self._sink.flush()
        if moved_on:
            self._path, self._offset = following / self._path.name, 0
            self.copy()
