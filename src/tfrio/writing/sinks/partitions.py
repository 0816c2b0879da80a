"""`partition_by`: each record goes to the shards of the folder that its values name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tfrio._core import spans
from tfrio.codec.encode import Sighting, Wire
from tfrio.errors import RowError
from tfrio.parallel import thread_map
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature
from tfrio.schema.ragged import Array
from tfrio.storage.sets import hive
from tfrio.storage.sets.staging import Receipt
from tfrio.writing.plan import UNSTATED, Plan
from tfrio.writing.sinks.base import Bookmark, Key, Keys, Rows, Sink, no_bookmark
from tfrio.writing.sinks.spill import Spill, Workspace

_BATCH_BYTES = 4 << 20


def keys_of(
    plan: Plan, wires: Mapping[str, Wire], seen: Mapping[str, Sequence[Sighting]], rows: int
) -> Keys:
    """Each record's values of the `partition_by` features. Raises RowError for one unfit for it."""
    keys = Keys([()], np.zeros(rows, np.int64))
    for name in plan.partition_by:
        try:
            stated = plan.schema.get(name, UNSTATED)
            values, codes = _distinct(name, wires.get(name), seen.get(name, ()), stated, rows)
        except RowError as error:
            raise RowError(error.problem, error.row, name) from None
        pairs, codes = np.unique(keys.codes * len(values) + codes, return_inverse=True)
        both = (divmod(pair, len(values)) for pair in pairs.tolist())
        keys = Keys([(*keys.distinct[key], values[value]) for key, value in both], codes)
    return keys


def _distinct(
    name: str, wire: Wire | None, sightings: Sequence[Sighting], stated: Feature, rows: int
) -> tuple[list[int | bytes | None], Array]:
    """One feature's distinct values, with None first, and for each row the index of its value."""
    found: list[int | bytes | None] = [None]
    codes = np.zeros(rows, np.int64)
    if wire is not None:
        present = [sighting for sighting in sightings if sighting.present]
        for sighting in present:
            if sighting.shape != () or stated.encoding or wire.sequence:
                problem = "partition_by needs one plain value in each record, and this is not one"
                raise RowError(problem, sighting.row)
        if wire.kind == dtypes.FLOAT_LIST:
            problem = (
                "partition_by cannot name a folder after a float; if the values are whole "
                "numbers, state 'int64' in schema="
            )
            raise RowError(problem, present[0].row)
        column = wire.column
        valid = np.arange(rows) if column.valid is None else np.flatnonzero(column.valid)
        values = column.values.reshape(-1)[column.splits[0][valid] if column.splits else valid]
        if column.is_spans:
            texts = spans.to_objects(values, False)
            numbers = {text: number for number, text in enumerate(dict.fromkeys(texts), 1)}
            codes[valid] = np.fromiter(map(numbers.__getitem__, texts), np.int64, len(texts))
            found += numbers
            for text, number in numbers.items():
                _check_length(name, text, codes, number)
        else:
            unique, inverse = np.unique(_as_integers(values), return_inverse=True)
            codes[valid] = inverse + 1
            found += unique.tolist()
    if stated.default is not None and not codes.all():
        problem = "it is null, and so would be read as its default but lie in the folder of nulls"
        raise RowError(f"{problem}; fill it in, since partition_by names it", int(codes.argmin()))
    return found, codes


def _as_integers(values: Array) -> Array:
    return values.view(np.int64) if values.dtype.kind in "mM" else values.astype(np.int64)


def _check_length(name: str, text: bytes, codes: Array, code: int) -> None:
    if 3 * (len(name.encode(errors="replace")) + len(text)) >= hive.MAX_NAME_BYTES:
        folder = hive.folder_name(name, text)
        if len(folder) > hive.MAX_NAME_BYTES:
            problem = (
                f"its folder, {folder[:40]}..., would have a name of {len(folder)} bytes, and the "
                f"limit is {hive.MAX_NAME_BYTES}; partition by shorter values"
            )
            raise RowError(problem, int(np.argmax(codes == code)))


class PartitionSink:
    """Holds every record back, and at the end writes each key's records through a new sink.

    So only a few files are open at once, however many keys there are. A receipt's `progress` is
    its key.
    """

    def __init__(self, new_sink: Callable[[], Sink], at_once: int, workspace: Workspace) -> None:
        self._new_sink, self._at_once = new_sink, at_once
        self._spill = Spill(workspace)
        self._labels: dict[Key, int] = {}
        self._no_rows: Rows | None = None  # shows the sidecar's types

    def write(self, rows: Rows) -> None:
        if rows.keys is None or not len(rows.numbers):
            self._no_rows = rows
            return
        known = self._labels
        labels = np.array([known.setdefault(key, len(known)) for key in rows.keys.distinct])
        self._spill.add(rows, labels[rows.keys.codes])

    def end_shard(self, number: int, bookmark: Callable[[], Bookmark | None]) -> None:
        raise NotImplementedError("partitioned input is not cut into shards")

    def finish(self, bookmark: Callable[[], Bookmark | None]) -> list[Receipt]:
        spill, keys = self._spill, list(self._labels)
        spill.seal()

        def write_one(label: int) -> list[Receipt]:
            receipts = self._written(spill.read(label, label + 1, _BATCH_BYTES))
            return [receipt._replace(progress=keys[label]) for receipt in receipts]

        labels = np.flatnonzero(spill.counts).tolist()
        written = thread_map(write_one, labels, self._at_once, lambda n: 4 * int(spill.sizes[n]))
        receipts = [receipt for some in written for receipt in some]
        spill.close()
        return receipts or self._written([] if self._no_rows is None else [self._no_rows])

    def _written(self, batches: Iterable[Rows]) -> list[Receipt]:
        sink = self._new_sink()
        try:
            for rows in batches:
                sink.write(rows)
            return sink.finish(no_bookmark)
        except BaseException:
            sink.rewind()
            raise

    def abort(self) -> None:
        self._spill.close()

    rewind = abort
