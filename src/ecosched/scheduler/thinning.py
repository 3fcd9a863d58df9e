"""A long record at a bounded cost. Samples are running totals, so its sums stay exact."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from ecosched.tracker.rundir import RunDir, Sample

_LINE_BYTES = 80
_WHOLLY_PAUSED = 0.999


def _at(record: mmap.mmap, offset: int) -> tuple[int, Sample] | None:
    """The first whole sample that begins after `offset`, and where it begins."""
    begin = record.find(b"\n", offset) + 1
    while begin and (end := record.find(b"\n", begin)) > 0:
        with suppress(ValueError, TypeError):
            return begin, Sample(*map(float, record[begin:end].split(b",")))
        begin = end + 1
    return None


def _is_mixed(before: Sample, after: Sample) -> bool:
    """Whether a pause or a suspend begins or ends between them."""
    elapsed_s = after.elapsed_s - before.elapsed_s
    paused = 0 < after.paused_s - before.paused_s < _WHOLLY_PAUSED * elapsed_s
    return paused or abs(after.time - before.time - elapsed_s) > 5


def _within(
    record: mmap.mmap, before: tuple[int, Sample], after: tuple[int, Sample]
) -> Iterator[Sample]:
    if _is_mixed(before[1], after[1]):
        middle = _at(record, (before[0] + after[0]) // 2)
        if not middle or middle[0] >= after[0]:
            middle = _at(record, before[0])
        if middle and middle[0] < after[0]:
            yield from _within(record, before, middle)
            yield middle[1]
            yield from _within(record, middle, after)


def samples(run: RunDir, most: int | None) -> Iterator[Sample]:
    """About `most` samples, evenly spread, with the first, the last and the edges of pauses."""
    size_bytes = run.samples_file.stat().st_size if run.samples_file.exists() else 0
    if most is None or size_bytes <= most * _LINE_BYTES:
        yield from run.samples()
        return
    with (
        open(run.samples_file, "rb") as file,
        mmap.mmap(file.fileno(), size_bytes, access=mmap.ACCESS_READ) as record,
    ):
        tail = range(max(size_bytes - 8 * _LINE_BYTES, 0), size_bytes, _LINE_BYTES // 4)
        offsets = [*range(0, size_bytes, size_bytes // most), *tail]
        found = sorted(dict(filter(None, (_at(record, at) for at in offsets))).items())
        yield from (sample for _, sample in found[:1])
        for before, after in pairwise(found):
            yield from _within(record, before, after)
            yield after[1]
