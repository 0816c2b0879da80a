"""Finishes a pass whose state 0.1 or 0.2 saved. No other comes here, and nothing may change.

Such a state is a position in the streaming order of those releases:

1. The files are laid out as *segments*. A large plain file is cut by bytes: a segment holds the
   records that start in its range. Any other file is one segment.
2. Laid end to end by size, the segments are divided evenly among the consumers. Two consumers that
   meet inside a segment share its items.
3. Each segment is read in *steps* of a fixed size.
4. A shuffle takes a step from each of 128 segments in turn, until it has a *group* of 32 MiB, and
   permutes that. Without a shuffle, each step is a group.

The global order and the stages are still those of 0.2, so their positions need no translation.
"""

from __future__ import annotations

import base64
import collections
import contextlib
import functools
import itertools
import json
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrio.codec.decode import count_features
from tfrio.errors import whole_number
from tfrio.parallel import Workers
from tfrio.reading import in_order
from tfrio.reading.extents import records_of
from tfrio.reading.files import DataFile
from tfrio.reading.payloads import Payloads
from tfrio.reading.reader import Reader
from tfrio.schema.feature import Schema, schema_to_json
from tfrio.schema.ragged import Array, splits_from
from tfrio.training.content import checksum
from tfrio.training.items import ItemKind, Items, Numbered, join
from tfrio.training.orders.window_shapes import WindowShape
from tfrio.training.streams import Length, Plan, Position, Run, Stream, nothing_to_repeat

_STEP_BYTES = 4 << 20  # of a file that is read in order
_CELL_BYTES = 256 << 10  # of one that is shuffled, or cut among ranks
_COMPRESSED_STEP_BYTES = 2 << 20  # of a shuffled view of compressed files
_OVERHANG_BYTES = 1 << 14  # a record that goes further past its cell is a step by itself
_WIDTH, _GROUP_BYTES, _STEP_CHARGE = 128, 32 << 20, 1024
_SMALLEST_CUT, _MOST_SEGMENTS = 2 << 20, 1 << 17
_FILES_TO_DEAL_WHOLE = 32  # with `even`, so many are not cut
_WHOLE, _GOLDEN = 1 << 32, 2654435769  # multiples of 2^32 / phi fill any interval evenly


def position_in(state: Mapping[str, Any]) -> Position:
    """Return a state's position. Version 1 has it among its own keys."""
    if state["version"] == 1:
        return {key: state[key] for key in ("epoch", "position", "open")}
    return dict(state["position"])


def window_identity(shape: WindowShape | None, schema: Schema) -> dict[str, object]:
    """Describe windows as these states do. They were grouped by their decoded size."""
    if shape is None:
        return {"windows": [], "columns or types": None}
    known: list[object] = [shape.length, shape.shift, shape.span - 1, list(shape.by)]
    features = sorted(schema_to_json(schema), key=lambda entry: entry["name"])
    found: dict[str, object] = {"windows": known, "columns or types": checksum(features)}
    if shape.horizon or shape.constants or shape.along or shape.across_files:
        known += [shape.horizon, list(shape.along), *["across files"] * shape.across_files]
        found["constants"] = list(shape.constants)
    return found


def consumer_identity(plan: Plan, is_job_wide: bool, for_worker: bool) -> dict[str, object]:
    """Describe a consumer as these states do."""
    if is_job_wide and not for_worker:
        return {}
    found: dict[str, object] = {
        "batch_size": plan.batch_size,
        "rank": [plan.part, plan.parts],
        "even": plan.evens and [plan.epochs, plan.drop_remainder],
    }
    workers = {"workers": [plan.worker, plan.worker_count]}
    return found | workers if plan.shuffle == "global" else found


class _Segment(NamedTuple):
    """A file, a range of its bytes or a range of item numbers, and which items there are ours."""

    file: int
    low: int = 0
    high: int = 0  # 0 for a whole file
    share: tuple[int, int] = (0, _WHOLE)
    span: tuple[int, int] = (0, 1 << 62)

    def chosen(self, first: int, count: int) -> Array:
        numbers = np.arange(first, first + count, dtype=np.uint64)
        places = numbers * np.uint64(_GOLDEN) % _WHOLE
        is_ours = (places >= self.share[0]) & (places < self.share[1])
        return np.flatnonzero(is_ours & (numbers >= self.span[0]) & (numbers < self.span[1]))


def _permutation(count: int, *seeds: int) -> Array:
    """Permute by NumPy's legacy generator, whose output never changes."""
    words = [part for seed in seeds for part in (seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF)]
    return np.random.RandomState(words).permutation(count)


def _position(
    epoch: int, group: int, admitted: int, active: list[list[int]], used: int
) -> Position:
    """Write a group's start: the segments begun, and the steps taken from those still open."""
    gaps = [b - a for a, b in itertools.pairwise([0, *(number for number, _ in active)])]
    packed = zlib.compress(json.dumps([gaps, [taken for _, taken in active]]).encode())
    text = base64.b64encode(packed).decode()
    return {"epoch": epoch, "position": [group, admitted, used], "open": text}


def _parse(position: Position) -> tuple[int, int, list[list[int]], int]:
    """Invert `_position`, apart from the epoch."""
    group, admitted, used = position["position"]
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(position["open"]), 1 << 16)
    except zlib.error as error:
        raise ValueError(error) from None
    gaps, taken = json.loads(text)
    active = [list(pair) for pair in zip(itertools.accumulate(gaps), taken, strict=True)]
    for number in (position["epoch"], group, admitted, used, *taken):
        whole_number("each number", number, 0)
    if len(active) > _WIDTH or not all(0 <= number < admitted for number, _ in active):
        raise ValueError("it names segments that were never started")
    return group, admitted, active, used


class FrozenOrder(Stream):
    """The streaming order of 0.1 and 0.2, over whole files or else over `numbered` items."""

    def __init__(
        self, reader: Reader, kind: ItemKind, numbered: Numbered | None, plan: Plan
    ) -> None:
        self._reader, self._kind, self._numbered, self._plan = reader, kind, numbered, plan

    def start(self) -> Position:
        return _position(self._plan.first_epoch, 0, 0, [], 0)

    def check(self, position: Position) -> None:
        _parse(position)

    def _scaled(self, usual: int, features: int) -> int:
        """Lengthen the steps of windows with the number of features."""
        narrow = 256 if usual == _CELL_BYTES else 1024
        return (
            usual * min(max(features, narrow), 5120) // narrow if self._kind.is_decoded else usual
        )

    @functools.cached_property
    def _step_bytes(self) -> int:
        if self._numbered is None:
            usual = _CELL_BYTES if self._plan.shuffle else _STEP_BYTES
            return self._scaled(usual, len(self._kind.decoder.schema))
        if not self._plan.shuffle:
            return _STEP_BYTES // 2
        largest = max(self._reader.files, key=lambda file: file.size)
        return _COMPRESSED_STEP_BYTES if largest.is_compressed else _CELL_BYTES

    @property
    def _step_items(self) -> int:
        return max(int(self._step_bytes / self._reader.record_bytes), 1)

    def _segments(self) -> list[_Segment]:
        plan, files = self._plan, self._reader.files
        if self._numbered is not None:
            count = self._numbered.count
            length = self._step_items * (count // (self._step_items * _MOST_SEGMENTS) + 1)
            return [_Segment(0, low, min(low + length, count)) for low in range(0, count, length)]
        large = [file for file in files if file.size >= _SMALLEST_CUT and not file.skip_damage]
        cuts = self._kind.shift == 1 and (plan.shuffle or plan.parts > 1)
        if plan.evens and len(files) >= _FILES_TO_DEAL_WHOLE:
            cuts = False
        if not (cuts and large) or large[0].is_compressed:
            return [_Segment(number) for number in range(len(files))]
        cell = _CELL_BYTES
        if self._kind.is_decoded:
            with contextlib.closing(large[0].blocks(cell)) as blocks:
                cell = self._scaled(cell, count_features(next(blocks).payloads()))
        length = cell * (sum(file.size for file in large) // (cell * _MOST_SEGMENTS) + 1)
        segments, cut = [], set(large)
        for number, file in enumerate(files):
            lows = range(0, file.size, length) if file in cut else ()
            own = [_Segment(number, low, min(low + length, file.size)) for low in lows]
            segments += own or [_Segment(number)]
        return segments

    def _count(self, segment: _Segment) -> int:
        if self._numbered is not None:
            return segment.high - segment.low
        file, kind = self._reader.files[segment.file], self._kind
        if not kind.counts_by_records:
            return sum(map(len, self._file_steps(file, segment)))
        if not segment.high or file.is_compressed:
            return 0 if segment.low else kind.items_in(file.count())
        stop = min(file.record_at(segment.high) + kind.overlap, file.record_at(file.size))
        return kind.items_in(stop - file.record_at(segment.low))

    @functools.cached_property
    def _share(self) -> list[_Segment]:
        segments, plan, dealt = self._segments(), self._plan, []
        if plan.shuffle:
            segments = [segments[index] for index in _permutation(len(segments), 0)]
        if plan.evens:
            counts = list(map(self._count, segments))
            fewest, longer = divmod(sum(counts), plan.parts)
            start, length = (
                plan.part * fewest + min(plan.part, longer),
                fewest + (plan.part < longer),
            )
            steps = [
                plan.steps_for(n * (plan.epochs or 0)) for n in (fewest, fewest + (longer > 0))
            ]
            if not plan.drop_remainder and steps[0] != steps[1]:
                start, length = start % sum(counts), fewest + 1  # one item is repeated
            for segment, count in zip(segments * 2, counts * 2):
                if (span := (max(start, 0), min(start + length, count)))[0] < span[1]:
                    dealt.append(segment._replace(span=span))
                start -= count
            return dealt
        sizes = [max(s.high - s.low or self._reader.files[s.file].size, 1) for s in segments]
        # In units of 1/parts of a byte, so that the boundaries are whole.
        edges = [edge * plan.parts for edge in splits_from(sizes).tolist()]
        low, high = (sum(sizes) * part for part in (plan.part, plan.part + 1))
        for segment, start, end in zip(segments, edges, edges[1:]):
            if start < high and end > low:
                first, stop = max(low, start) - start, min(high, end) - start
                share = first * _WHOLE // (end - start), stop * _WHOLE // (end - start)
                dealt.append(segment._replace(share=share))
        return dealt

    def length(self, may_read: bool) -> Length | None:
        """Count the batches under `even`, where a longer share may have to stop short."""
        plan = self._plan
        if not plan.evens:
            return None
        total = sum(map(self._count, self._segments()))
        items = total // plan.parts if plan.drop_remainder else -(-total // plan.parts)
        return Length(plan.steps_for(items * (plan.epochs or 0)))

    def _file_steps(self, file: DataFile, segment: _Segment) -> Iterator[Items]:
        kind = self._kind
        if not segment.high or file.is_compressed:
            blocks = () if segment.low else file.blocks(self._step_bytes, read_ahead=False)
            yield from map(kind.series(), (Payloads.of([block]) for block in blocks))
            return
        for low in range(segment.low, segment.high, self._step_bytes):
            high = min(low + self._step_bytes, segment.high)
            first, stop, bounds = file.record_at(low), file.record_at(high), file.index()
            if first < stop and kind.is_decoded:
                yield kind.series()(records_of(file, first, min(stop + kind.overlap, len(bounds))))
            elif first < stop:
                edges = itertools.pairwise(_cell_edges(bounds, first, stop, high))
                yield from (kind.series()(records_of(file, a, b)) for a, b in edges)

    def _steps(self, segment: _Segment) -> Iterator[tuple[Items | None, int]]:
        """Yield our items in each step of a segment, and what the step counts for in a group."""
        if self._numbered is not None:
            for low in range(segment.low, segment.high, self._step_items):
                count = min(self._step_items, segment.high - low)
                if len(rows := segment.chosen(low - segment.low, count)):
                    yield (items := self._numbered.read(low + rows)), items.held_bytes
            return
        first = 0
        for items in self._file_steps(self._reader.files[segment.file], segment):
            rows = segment.chosen(first, len(items))
            yield items.take(rows) if len(rows) else None, items.held_bytes
            if (first := first + len(items)) > segment.span[1]:
                return

    def _groups(self, position: Position, threads: Workers) -> Iterator[Run]:
        """Yield the rest of an epoch, with a run for each group."""
        plan, epoch, share, width = self._plan, position["epoch"], self._share, 1
        first_group, admitted, opened, _ = _parse(position)
        if admitted > len(share):
            raise ValueError("the loader's state is past the end of its data")
        if plan.shuffle:
            share = [share[index] for index in _permutation(len(share), plan.seed, epoch)]
            width = max(_WIDTH * _CELL_BYTES // self._step_bytes, 1)
        active = collections.deque(opened)
        steps = {n: itertools.islice(self._steps(share[n]), taken, None) for n, taken in active}
        ready: dict[int, tuple[Items | None, int] | None] = {}
        for group in itertools.count(first_group):
            after = functools.partial(_position, epoch, group, admitted, [*map(list, active)])
            parts: list[Items] = []
            held = 0
            while held < (_GROUP_BYTES if plan.shuffle else 1):
                while len(active) < width and admitted < len(share):
                    active.append([admitted, 0])
                    steps[admitted] = itertools.islice(self._steps(share[admitted]), None)
                    admitted += 1
                if not active:
                    break
                if active[0][0] not in ready:
                    coming = [n for n, _ in itertools.islice(active, 16) if n not in ready]
                    ready |= zip(coming, threads.map(lambda n: next(steps[n], None), coming))
                number, taken = active.popleft()
                if (step := ready.pop(number)) is None:
                    del steps[number]
                    continue
                active.append([number, taken + 1])
                if step[0] is not None:
                    parts.append(step[0])
                    held += step[1] + _STEP_CHARGE
            if not parts:
                return
            items = join(parts)
            if plan.shuffle:
                items = items.take(_permutation(len(items), plan.seed, epoch, group))
            yield Run(items.compacted(), after)

    def runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        plan, used = self._plan, _parse(position)[3]
        with in_order.readers(self._reader.files, workers) as threads:
            while plan.has_epoch(epoch := position["epoch"]):
                is_empty = position["position"][:2] == [0, 0]
                for run in self._groups(position, threads):
                    if used < len(run):
                        yield run.after(used)
                    is_empty, used = False, 0
                if is_empty and plan.epochs is None and plan.worker_count == 1:
                    raise nothing_to_repeat(plan, "records", plan.parts > 1)
                if is_empty:
                    return
                position = _position(epoch + 1, 0, 0, [], 0)


def _cell_edges(bounds: Array, first: int, stop: int, high: int) -> Sequence[int]:
    """Divide the records that start in a cell, which ends at byte `high`, into steps."""
    read_to, ends = high + _OVERHANG_BYTES, bounds[:, 1]
    if ends[stop - 1] <= read_to:
        edges = [first, stop]
    else:
        edges = [first, stop] if stop - first == 1 else [first, stop - 1, stop]
        while read_to < ends[stop - 1]:
            has_header = read_to - bounds[stop - 1, 0] >= 12
            read_to = max(read_to + _OVERHANG_BYTES, int(ends[stop - 1]) * has_header)
    # Reading went on until it had a whole header. Each tiny record that this met is an empty step.
    while (done := int(bounds.reshape(-1).searchsorted(read_to, "right")) // 2) < len(bounds):
        if read_to - ends[done - 1] >= 12 or ends[done] > read_to + 12:
            break
        edges.append(stop)
        read_to += 12
    return edges
