"""From a workbook on standard input to its sheets as JSON. The argument is the most cells.

It runs as a process of its own, because the library holds every cell up to the furthest one, and
aborts when memory runs out.
"""

import io
import json
import resource
import sys
from contextlib import suppress
from datetime import timedelta

from python_calamine import CalamineError, CalamineWorkbook

_MEMORY_BYTES = 800_000_000


def _as_text(time: object) -> str:
    return f"{time.total_seconds():f}s" if isinstance(time, timedelta) else str(time)


if __name__ == "__main__":
    for limit, most in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MEMORY_BYTES):
        with suppress(ValueError, OSError):  # there may be a lower one already
            resource.setrlimit(limit, (most, most))
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(sys.stdin.buffer.read()))
        sheets = [each for each in map(book.get_sheet_by_name, book.sheet_names) if each.end]
    except CalamineError as error:
        sys.exit(str(error))
    if sum((each.total_height + 1) * (each.total_width + 1) for each in sheets) > int(sys.argv[1]):
        raise MemoryError
    rows = {each.name: each.to_python(skip_empty_area=False) for each in sheets}
    print(json.dumps(rows, default=_as_text))
