"""`StepReader`: the steps of a view's records, numbered and read as a `Reader`'s records are.

So a `View` of it filters, selects and maps steps as it does records.
"""

from __future__ import annotations

import functools
from collections.abc import Generator, Sequence

import numpy as np

from tfrio._core.steps import join_runs
from tfrio.errors import CorruptRecordError
from tfrio.parallel import Workers, thread_map
from tfrio.reading import in_order, random_access
from tfrio.reading.decoder import Decoder
from tfrio.reading.decoding.plan import DecodePlan, located
from tfrio.reading.files import DataFile, fit_in_cache
from tfrio.reading.filters import Filter
from tfrio.reading.payloads import Origins, Payloads, grouped
from tfrio.reading.random_access import Numbering
from tfrio.reading.reader import Reader
from tfrio.reading.steps.gather import (
    Columns,
    Held,
    Outputs,
    RecordLists,
    StepDecoder,
    Steps,
    list_lengths,
    mean_bytes,
    take_items,
)
from tfrio.reading.steps.index import UNKNOWN, StepIndex, whole_runs
from tfrio.reading.steps.shape import StepShape
from tfrio.reading.views import Indices, View
from tfrio.schema.ragged import Array, splits_from
from tfrio.system import ProcessLock

_SMALL_RECORD = 8 << 10  # streaming such records whole costs less than reading parts of them
_HELD_BYTES = 8 << 20  # of the records that scattered steps are taken from at once
_NEARBY_BYTES = 1 << 10  # items that are closer than this are read together
_SAMPLED_STEPS = 8
_ONE_ITEM = np.zeros((1, 2), np.int64)


class StepReader(Reader):
    """Reads the steps of the records of `parent`.

    Args:
        any_length: More features whose length must not be guessed from a sample.
    """

    is_stored = False

    def __init__(self, parent: View, shape: StepShape, any_length: Sequence[str] = ()) -> None:
        self.parent, self.shape, self._any_length = parent, shape, any_length
        stored = self.stored
        self.files, self.all_files, self.given = stored.files, stored.all_files, stored.given
        self.workers, self.locate, self.pruner = stored.workers, stored.locate, None
        self._settled: tuple[Decoder, StepDecoder, StepNumbering] | None = None
        self._lock = ProcessLock()

    def _settle(self) -> tuple[Decoder, StepDecoder, StepNumbering]:
        """Set up for the parent's schema, and again if that has been inferred again."""
        with self._lock:
            source = given = self.parent.decoder
            if self._settled is None or self._settled[0] is not given:
                index = None
                if isinstance(source, DecodePlan):
                    source = source.with_any_length([*self.shape.names, *self._any_length])
                    index = StepIndex(self.stored, source, self.shape)
                decoder = StepDecoder(source, self.shape, self.shape.schema(source.schema))
                self._settled = given, decoder, StepNumbering(self.parent, decoder, index)
            return self._settled

    @property
    def stored(self) -> Reader:
        """The reader of the records in the files."""
        return self.parent.reader.stored

    @property
    def resolved(self) -> DecodePlan | None:  # type: ignore[override]
        """The plan of the stored records."""
        return self.stored.resolved

    @property
    def fields(self) -> DecodePlan:
        """The plan of the stored records."""
        return self.stored.fields

    @property
    def decoder(self) -> StepDecoder:
        """What gathers the steps' columns."""
        return self._settle()[1]

    @property
    def numbering(self) -> StepNumbering:  # type: ignore[override]
        """What counts the steps, and finds them by number."""
        return self._settle()[2]

    def identity(self) -> list[object]:
        """Identify the records, and how they are exploded."""
        return [*self.parent.identity(), self.shape.identity]

    def of_files(self, files: Sequence[DataFile]) -> StepReader:
        """Return a reader of the steps in some of the files."""
        parent = self.parent.over(self.parent.reader.of_files(files))
        return StepReader(parent, self.shape, self._any_length)

    def narrowed(self, test: Filter) -> Reader | None:
        """Apply a filter to whole records instead, if it needs only their own features."""
        if test.names is None or any(self.shape.outputs[n].kind != "record" for n in test.names):
            return None
        return StepReader(self.parent.where(test), self.shape, self._any_length)

    def stored_numbers(self, numbers: Array) -> Array:
        """Find the stored record that each of these steps comes from."""
        numbering = self.numbering
        return self.parent.reader.stored_numbers(numbering.records[numbering.locate(numbers)[0]])

    @property
    def is_counted(self) -> bool:
        """Whether `count` would read nothing."""
        return self.numbering.is_complete

    def count(self, indexes: bool = False) -> int:
        """Count the steps."""
        return self.numbering.count_to(np.inf)

    @property
    def record_bytes(self) -> float:
        """The size of an average step."""
        return self.numbering.step_bytes

    @functools.cached_property
    def prefers_parts(self) -> bool:
        """Whether reading steps through the index costs less than holding whole records."""
        numbering, largest = self.numbering, max(self.files, key=lambda file: file.size)
        if not (numbering.index and numbering.index.cuts_all and numbering.reads_parts):
            return False
        # A large first record is judged by its header, so that it is not read.
        first = int.from_bytes(largest.read(0, 8), "little") if largest.size > _SMALL_RECORD else 0
        return first >= _SMALL_RECORD or largest.first_record_bytes() >= _SMALL_RECORD

    def payloads(self, workers: Workers) -> Generator[Payloads, None, None]:
        """Yield all the steps: as their records stream past, unless they have been numbered."""
        if self.is_counted and (count := self.count()) and self.prefers_parts:
            return in_order.of_positions(self.numbering.fetch, count, self.record_bytes, Workers(1))
        source = self.decoder.source
        return workers.map(
            lambda records: Held.of(self.shape, source, records).steps(),
            self.parent.payloads(workers),
            lambda records: records.nbytes,
        )


class _Unreadable(Exception):
    """Part of a record is not what the index says. Reading all of it names any damage."""


class StepNumbering(Numbering, RecordLists):
    """Numbers the steps of a view, and stands for its records as long as they are not read.

    Attributes:
        records: The reader's number for each record that has been counted.
        firsts: The number of each one's first step, and then their total.
        index: The step index, unless the records have been mapped or exploded.
    """

    def __init__(self, parent: View, decoder: StepDecoder, index: StepIndex | None) -> None:
        self._parent, self._source = parent, decoder.source
        self.shape, self.index, self.is_complete = decoder.shape, index, False
        self.records, self.lengths = np.zeros((2, 0), np.int64)
        self.firsts, self._step_bytes = np.zeros(1, np.int64), 0.0
        self._recent: dict[bytes, tuple[ProcessLock, list[Held]]] = {}
        self._clustered: dict[bytes, tuple[Array, Array]] = {}
        self._lock = ProcessLock()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_recent": {}}

    @functools.cached_property
    def can_seek(self) -> bool:
        """Whether the files are plain, and local or cached."""
        reader = self._parent.reader
        files = [file for file in reader.files if file.size]
        if any(file.file.is_remote for file in files) and not fit_in_cache(files):
            return False
        return not any(reader.each_file(lambda file: file.size and file.is_compressed))

    @property
    def reads_parts(self) -> bool:
        """Whether a step is read without the rest of its record."""
        return self.index is not None and self.can_seek

    # Counting

    def count_to(self, number: float) -> int:
        """Count records until this step is inside them. Returns the number of steps counted."""
        with self._lock:
            while not self.is_complete and number >= self.firsts[-1]:
                low, parent = len(self.records), self._parent
                if number == np.inf or not parent.is_whole:
                    records, is_last = self._all_records()[low:], True
                else:
                    records = np.arange(low, min(parent.count_to(2 * low), 2 * low + 1))
                    is_last = not len(records)
                self.lengths = np.append(self.lengths, self._measure(records))
                self.records = np.append(self.records, records)
                self.firsts = splits_from(self.shape.counts(self.lengths))
                self.is_complete = is_last
            return int(self.firsts[-1])

    def _all_records(self) -> Array:
        """List the parent's records. Its count and its filters use the index where they can."""
        parent, index = self._parent, self.index
        if index is not None and parent.selection is None:
            index.open(range(len(parent.reader.files)))
        needs = [test.names for test, content in parent.filters]
        if index is None or not needs or None in needs or parent.is_counted or not self.can_seek:
            return random_access.as_array(parent.numbers())
        names = tuple(dict.fromkeys(name for own in needs for name in own or ()))
        numbers = random_access.as_array(parent.unfiltered().numbers())
        totals = splits_from(index.sizes(numbers)) // _HELD_BYTES

        def passing(some: Array) -> Array:
            found = index.excerpts(names, whole_runs(some))
            records = parent.reader.numbering.fetch(some) if found is None else found[0]
            return np.asarray(some[parent.passing(records)])

        parts = np.split(numbers, np.flatnonzero(np.diff(totals[:-1])) + 1)
        return np.concatenate(list(thread_map(passing, parts, parent.reader.workers)))

    def _measure(self, records: Array) -> Array:
        """Find the length of these records' lists. Raises for the first whose lists are unequal."""
        lengths = self.index.lengths(records) if self.index else np.full(len(records), UNKNOWN)
        if len(unknown := np.flatnonzero(lengths == UNKNOWN)):
            lists, view = self._source.only(self.shape.names), self._parent

            def measure(payloads: Payloads) -> Array:
                with located(payloads):
                    return list_lengths(lists.decode(payloads), self.shape)

            if self.index is not None or not view.is_counted or len(records) < view.count():
                view = view.unselected().select(Indices(records[unknown]))
            lengths[unknown] = np.concatenate(list(view.map(measure)))
        return lengths

    @property
    def step_bytes(self) -> float:
        """The size of an average step, judged by a few from all over. Saved states rely on it."""
        self._step_bytes = self._step_bytes or self._sampled_bytes()
        return self._step_bytes

    def _sampled_bytes(self) -> float:
        count, outputs = self.count_to(np.inf), self.shape.outputs
        singles = {key: output._replace(offsets=None) for key, output in outputs.items()}
        singles = {key: output for key, output in singles.items() if output.name}
        numbers = np.unique(count * np.arange(1, 2 * _SAMPLED_STEPS, 2) // (2 * _SAMPLED_STEPS))
        total = 0.0
        for number in numbers[numbers < count]:
            for key, column in self.fetch(np.array([number])).gather(singles).items():
                offsets = outputs[key].offsets
                total += mean_bytes(column) * (1 if offsets is None else len(offsets))
        return total / len(numbers) + 8

    # Reading whole records

    def locate(self, numbers: Array) -> tuple[Array, Array]:
        """Find each step's record, among those counted, and its position there."""
        firsts = self.firsts
        rows = firsts.searchsorted(numbers, "right") - 1
        return rows, (numbers - firsts[rows]) * self.shape.shift

    def fetch_one(self, number: int) -> Steps:
        """Return one step."""
        return self.fetch(np.array([number]))

    def fetch(self, numbers: Array, large_keys: tuple[bytes, ...] = ()) -> Steps:
        """Return the steps with these numbers, unread if they can be read by themselves."""
        rows, at = self.locate(numbers)
        if self.reads_parts or not len(rows):
            return Steps.at(self, rows, at)
        return self._scattered(rows, at)

    def hold(self, rows: Array, at: Array) -> Steps:
        """Read all of the records that these steps lie in. The last few are remembered."""
        distinct, inverse = np.unique(rows, return_inverse=True)
        with self._lock:
            recent = dict([*self._recent.items()][-1:]) if len(distinct) <= 2 else {}
            entry = self._recent.get(key := distinct.tobytes()) or (ProcessLock(), [])
            self._recent = recent | {key: entry} if len(distinct) <= 2 else {}
        with entry[0]:
            if not entry[1]:
                records = self._parent.reader.numbering.fetch(self.records[distinct])
                held = Held.of(self.shape, self._source, records)
                if (differ := held.lengths != self.lengths[distinct]).any():
                    place = records.place(int(differ.argmax()))
                    raise CorruptRecordError(f"{place} has changed since its steps were counted")
                entry[1].append(held)
        return Steps.at(entry[1][0], inverse, at)

    def _scattered(self, rows: Array, at: Array) -> Steps:
        """Read whole records a few at a time, and keep just these steps of them."""
        distinct = np.unique(rows)
        size = max(int(_HELD_BYTES / self._parent.reader.record_bytes), 1)
        if len(distinct) <= max(size, 2):
            return self.hold(rows, at)
        parts = grouped(distinct.searchsorted(rows) // size)
        found = Steps.concat([self.hold(rows[own], at[own]).copied() for own in parts])
        return found.take(np.argsort(np.concatenate(parts)))

    # Reading parts of records

    def origins(self, rows: Array) -> Origins:
        """Find where these records are stored."""
        assert self.index is not None
        return self.index.origins(self.records[rows])

    def gather(self, outputs: Outputs, rows: Array, at: Array) -> Columns:
        """Read and check just the bytes of these steps."""
        try:
            return super().gather(outputs, rows, at)
        except _Unreadable:
            return self._scattered(rows, at).gather(outputs)

    def _decoded(self, names: tuple[str, ...], runs: Array) -> tuple[Columns, dict[str, Array]]:
        assert self.index is not None
        if (found := self.index.excerpts(names, runs)) is None:
            raise _Unreadable
        return self.index.excerpt_plan.only(names).decode(found[0]), found[1]

    def whole(self, names: tuple[str, ...], rows: Array) -> Columns:
        """Read some features of these records."""
        zeros = np.zeros(len(rows), np.int64)
        runs, places = join_runs(self.records[rows], zeros, zeros + 1, _ONE_ITEM)
        columns, _ = self._decoded(names, runs)
        return {name: column.take(places[:, 0]) for name, column in columns.items()}

    def _clusters(self, offsets: Array) -> tuple[Array, Array]:
        """Group offsets that are close. Return each group's bounds, and each offset's group."""
        if (key := offsets.tobytes()) not in self._clustered:
            assert self.index is not None
            sizes, distinct = self.index.sizes(self.records[:1000]), np.unique(offsets)
            gap = 1 + _NEARBY_BYTES * self.lengths[: len(sizes)].sum() / (sizes.sum() + 1)
            groups = np.split(distinct, np.flatnonzero(np.diff(distinct) > gap) + 1)
            bounds = np.array([(group[0], group[-1]) for group in groups])
            self._clustered[key] = bounds, bounds[:, 0].searchsorted(offsets, "right") - 1
        return self._clustered[key]

    def items(self, names: tuple[str, ...], rows: Array, at: Array, offsets: Array) -> Columns:
        """Read each run of wanted items once, and take the items from the runs."""
        bounds, clusters = self._clusters(offsets)
        runs, places = join_runs(self.records[rows], at, self.lengths[rows], bounds)
        assert self.index is not None
        columns = {n: found for n in names if (found := self.index.values(n, runs)) is not None}
        firsts = dict.fromkeys(columns, runs[:, 2])
        if others := tuple(name for name in names if name not in columns):
            decoded, their_firsts = self._decoded(others, runs)
            columns, firsts = columns | decoded, firsts | their_firsts
        places = places[:, clusters] if len(bounds) > 1 else places
        wanted = self.nearest(rows, at, offsets)
        for name, column in columns.items():
            lists = column.as_lists()
            starts = lists.splits[0][:-1] - firsts[name]
            if (starts + runs[:, 3] > lists.splits[0][1:]).any():
                raise _Unreadable
            columns[name] = take_items(name, lists, starts[places] + wanted)
        return columns
