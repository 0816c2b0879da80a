"""`View`: which records of a `Reader` a dataset has, and the plain ways of reading them.

A view is a selection by position, which may be of everything, followed by filters. Filters run on
records as they stream past. A selection needs the records to be numbered, and so an index.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from tfrio.columns.column import Column
from tfrio.errors import SchemaError
from tfrio.parallel import Workers
from tfrio.reading import extents, in_order, random_access, spool
from tfrio.reading.decoder import Content, Decoder
from tfrio.reading.decoding import surveys
from tfrio.reading.filters import (
    BoundFilter,
    ExpressionFilter,
    Filter,
    FunctionFilter,
    known_names,
    passing,
    split_identity,
)
from tfrio.reading.folders.hive import KeptFiles, Pruner
from tfrio.reading.payloads import Payloads
from tfrio.reading.permutation import Permutation
from tfrio.reading.reader import Reader
from tfrio.schema.feature import Schema
from tfrio.schema.ragged import Array
from tfrio.system import ProcessLock, is_instance
from tfrio.transforms.split import Split, labels_by_position

if TYPE_CHECKING:
    import pyarrow.compute as pc

Result = TypeVar("Result")
_CHUNK = 1 << 20  # positions that are worked on at once


class Selector(Protocol):
    """Chooses records by their positions. The states of 0.2.0 identify it by its repr."""

    def positions(self, count_to: Callable[[float], int]) -> Array | range:
        """Return the chosen positions. `count_to(n)` counts the records, at least up to n."""

    def identity(self) -> object:
        """Return JSON that differs between choices, and is the same in every process."""


class Indices:
    """The records that the user names."""

    def __init__(self, index: random_access.Index) -> None:
        self._index = index if isinstance(index, slice | range) else np.array(index)

    def __repr__(self) -> str:
        if isinstance(self._index, slice | range):
            return repr(self._index)
        return f"indices {zlib.crc32(self._index.astype('<i8').tobytes()):08x}"

    def positions(self, count_to: Callable[[float], int]) -> Array | range:
        """Check the indices, and make negative ones count from the end."""
        return random_access.numbers_for(self._index, count_to)

    def identity(self) -> object:
        """Give the bounds of a range, or a checksum of any other indices."""
        index = self._index
        if isinstance(index, slice | range):
            bounds = index.start, index.stop, index.step
            return [None if bound is None else int(bound) for bound in bounds]
        return ["indices", index.dtype == bool, zlib.crc32(index.astype("<i8").tobytes())]


@dataclasses.dataclass(frozen=True)
class Sample:
    """A uniform sample of exactly this share of the records, rounded, in their order."""

    fraction: float
    seed: int

    def positions(self, count_to: Callable[[float], int]) -> Array:
        """Take the start of a permutation, and sort it."""
        count = count_to(np.inf)
        permutation, chosen = Permutation(count, self.seed), np.arange(round(count * self.fraction))
        for low in range(0, len(chosen), _CHUNK):
            chosen[low : low + _CHUNK] = permutation(chosen[low : low + _CHUNK])
        chosen.sort()
        return chosen

    def identity(self) -> object:
        """Give the fraction and the seed."""
        return ["sample", self.fraction, self.seed]


@dataclasses.dataclass(frozen=True)
class SplitByPosition:
    """One part of a split that has no key."""

    split: Split
    label: int

    def positions(self, count_to: Callable[[float], int]) -> Array:
        """Draw a part for every position, and keep those of this one."""
        count, parts = count_to(np.inf), [np.zeros(0, np.int64)]
        for low in range(0, count, _CHUNK):
            labels = labels_by_position(self.split, 0, low, min(_CHUNK, count - low))
            parts.append(low + np.flatnonzero(labels == self.label))
        return np.concatenate(parts)

    def identity(self) -> object:
        """Identify the split by all that decides its members."""
        return split_identity(self.split, self.label)


class InFiles:
    """The records of a view that lie in the files with these names."""

    def __init__(self, view: View, names: frozenset[str]) -> None:
        self.view, self.names = view, names
        self.kept = np.array([file.name in names for file in view.reader.files])

    def __repr__(self) -> str:
        return f"files {zlib.crc32(self.kept.tobytes()):08x}"

    def positions(self, count_to: Callable[[float], int]) -> Array | range:
        """Find each record's file, and keep the records of the kept files."""
        if not self.kept.any():
            return range(0)
        numbers = random_access.as_array(self.view.numbers())
        files = np.searchsorted(self.view.reader.numbering.firsts, numbers, "right") - 1
        return np.flatnonzero(self.kept[files])

    def identity(self) -> None:
        """Add nothing: the filter that follows decides, and this only saves reading."""


class View:
    """Says which records of a reader there are, and what they hold.

    Nothing is read until records or their count are needed, and counts are remembered.
    """

    def __init__(
        self,
        reader: Reader,
        selection: tuple[View, Selector] | None = None,
        filters: tuple[BoundFilter, ...] = (),
        content: Content | None = None,
    ) -> None:
        self.reader, self.selection, self.filters = reader, selection, filters
        self.content = content
        self._selected: Array | range | None = None  # before the filters
        self._numbers: Array | range | None = None
        self._lock = ProcessLock()

    def filter(self, predicate: object, columns: tuple[str, ...] | None) -> View:
        """Keep the records for which an expression, or a function of these features, is true."""
        pruner = self._pruner
        if is_instance(predicate, "pyarrow._compute", "Expression"):
            if pruner and self.reader.resolved is None:
                # Folders are ruled out first, so that their files are not opened for the schema.
                with contextlib.suppress(SchemaError):  # the other folders may have what it lacks
                    view = self._pruned(pruner.by_expression(predicate, self.reader))
                    if view is not self:
                        return view._matching(predicate, columns)
            self.reader.fields  # noqa: B018 (with all the types known, more may be ruled out)
            view = self._pruned(pruner.by_expression(predicate, self.reader) if pruner else None)
            return view._matching(predicate, columns)
        if not callable(predicate):
            raise TypeError(
                "filter takes a pyarrow expression or a function of a batch, not a "
                f"{type(predicate).__name__}; for a mask or indices, use select"
            )
        if columns is not None and not (pruner and pruner.knows(columns, self.reader)):
            columns = known_names("columns", columns, self.schema)
        return self.where(FunctionFilter(predicate, columns))

    @property
    def _pruner(self) -> Pruner | None:
        """Folders tell nothing of features that a map may have changed."""
        return self.reader.pruner if self.is_stored else None

    def where(self, test: Filter) -> View:
        """Keep the records that also pass this test."""
        pruner = self._pruner
        return self._pruned(pruner.by_filter(test, self.reader) if pruner else None)._with(test)

    def _matching(self, expression: pc.Expression, columns: tuple[str, ...] | None) -> View:
        known_names("columns", columns or (), self.schema)
        return self._with(ExpressionFilter(expression, self.decoder))

    def _with(self, test: Filter) -> View:
        if self._has_all and self.content is None and (reader := self.reader.narrowed(test)):
            return View(reader)
        filters = (*self.filters, BoundFilter(test, self.content))
        view = View(self.reader, self.selection, filters, self.content)
        view._selected = self._selected
        return view

    def _pruned(self, files: KeptFiles | None) -> View:
        """Leave out the files that a filter rules out by their folders."""
        if files is None or files.kept.all():
            return self
        if self.selection is not None or not files.kept.any():
            holds = files.holds_for(self.reader.fields)
            names = frozenset(f.name for f in itertools.compress(self.reader.files, files.kept))
            selector = InFiles(View(self.reader, self.selection), names)
            return View(self.reader, (selector.view, selector), self.filters) if holds else self
        reader = self.reader.of_files(list(itertools.compress(self.reader.files, files.kept)))
        return View(reader, None, self.filters) if files.holds_for(reader.fields) else self

    def select(self, selector: Selector) -> View:
        """Keep the records at some positions of this view."""
        return View(self.reader, (self, selector), (), self.content)

    def holding(self, content: Content) -> View:
        """Keep the same records, with other features."""
        view = copy.copy(self)
        view.content, view._lock = content, ProcessLock()
        return view

    def unselected(self) -> View:
        """Return every record of the files, with this view's features."""
        return View(self.reader, None, (), self.content)

    def over(self, reader: Reader) -> View:
        """Make the same choices again among fewer files, as they were before an append."""
        if self.selection is None:
            return View(reader, None, self.filters, self.content)
        parent, selector = self.selection[0].over(reader), self.selection[1]
        if isinstance(selector, InFiles):
            selector = InFiles(parent, selector.names)
            if selector.kept.all():
                return View(reader, parent.selection, self.filters, self.content)
        return View(reader, (parent, selector), self.filters, self.content)

    def as_it_is(self) -> View:
        """Copy the view, so that inferring the schema of one leaves the other's alone."""
        view = copy.copy(self)
        view.reader = copy.copy(self.reader)
        return view

    @property
    def _has_all(self) -> bool:
        return self.selection is None and not self.filters

    @property
    def is_whole(self) -> bool:
        """Whether it has every record of its files."""
        return self._has_all and self.reader.is_stored

    @property
    def is_stored(self) -> bool:
        """Whether its records hold just what the reader's plan decodes from the files."""
        return self.content is None and self.reader.is_stored

    @property
    def decoder(self) -> Decoder:
        """What turns its records into columns."""
        return self.reader.decoder if self.content is None else self.content.decoder

    @property
    def schema(self) -> Schema:
        """The features of its records."""
        return self.decoder.schema

    def passing(self, payloads: Payloads) -> Array:
        """Return the rows of these records that pass the filters."""
        return passing(self.filters, self.reader.decoder, payloads)

    def identity(self) -> list[object]:
        """Return JSON that identifies the choice of records, for a saved state."""
        steps = self.reader.identity()
        if self.selection is not None:
            parent, selector = self.selection
            steps = [*parent.identity(), selector.identity()]
        return [step for step in steps if step] + [test.identity() for test, _ in self.filters]

    def describe(self) -> list[str]:
        """List the calls that made it, in the words that the states of 0.2.0 hold."""
        before = self.selection and [*self.selection[0].describe(), repr(self.selection[1])]
        return [
            *(before or map(str, self.reader.identity())),
            *(test.description for test, _ in self.filters),
        ]

    # Counting

    @property
    def is_counted(self) -> bool:
        """Whether `count` would read nothing."""
        if self._numbers is not None or self.filters:
            return self._numbers is not None
        return self.reader.is_counted if self.selection is None else self.selection[0].is_counted

    def count(self) -> int:
        """Count the records."""
        return self.reader.count() if self._has_all else len(self.numbers())

    def count_to(self, position: float) -> int:
        """Count the records, but perhaps no further than this position."""
        return self.reader.numbering.count_to(position) if self._has_all else self.count()

    def numbers_at(self, positions: Array | range) -> Array | range:
        """Return the reader's numbers for the records at these positions, which exist."""
        if self._has_all:
            return positions
        numbers = self.numbers()
        if isinstance(numbers, range) and isinstance(positions, range) and positions:
            step = numbers.step * positions.step
            return range(numbers[positions[0]], numbers[positions[-1]] + step, step)
        return random_access.take(numbers, random_access.as_array(positions))

    def _selected_numbers(self) -> Array | range:
        with self._lock:
            if self._selected is None and self.selection is None:
                self._selected = range(self.reader.count(indexes=True))
            elif self._selected is None and self.selection is not None:
                parent, selector = self.selection
                self._selected = parent.numbers_at(selector.positions(parent.count_to))
            assert self._selected is not None
            return self._selected

    def numbers(self) -> Array | range:
        """Return the reader's number for each record. With filters, this costs one pass."""
        with self._lock:
            if self._numbers is None and self.filters:
                if not self.reader.is_stored:  # once counted, steps can be read a feature at a time
                    self.reader.count()
                positions = self._passing_positions()
                self._numbers = random_access.take(self._selected_numbers(), positions)
            elif self._numbers is None:
                self._numbers = self._selected_numbers()
            return self._numbers

    def _passing_positions(self) -> Array:
        parts, first = [np.zeros(0, np.int64)], 0

        def test(payloads: Payloads) -> tuple[Array, int]:
            return self.passing(payloads), len(payloads)

        for rows, count in self.unfiltered().map(test):
            parts.append(first + rows)
            first += count
        return np.concatenate(parts)

    def resolved(self, start: int, stop: int) -> View:
        """Take a range of the records by number, so that no filter has to run again."""
        numbers = self.numbers()[start:stop]
        return self.unselected().select(Indices(numbers))

    def unfiltered(self) -> View:
        """Return the records that the filters are applied to."""
        view = View(self.reader, self.selection, (), self.content)
        if self.selection is not None:
            view._selected = self._selected_numbers()
        return view

    # Reading

    def payloads(
        self, workers: Workers, holds_all: bool = False
    ) -> Generator[Payloads, None, None]:
        """Yield all the records in order, a task's worth at a time."""
        reader = self.reader
        if self.selection is None:
            parts = reader.payloads(workers)
        elif spool.is_worth_spooling(reader, numbers := self._selected_numbers()):
            parts = spool.spooled(reader, random_access.as_array(numbers), workers)
        else:
            chosen = self.unfiltered()
            count = chosen.count()
            size = reader.record_bytes if count else 1
            parts = in_order.of_positions(chosen.fetch, count, size, workers)
        known = reader.resolved or (None if reader.given.needs_records else reader.given)
        features = None if known is None else len(known.fields)
        passing = self.passing if self.filters else None
        return in_order.regrouped(parts, passing, features, workers, holds_all)

    def map(self, function: Callable[[Payloads], Result]) -> Generator[Result, None, None]:
        """Call a function on all the records, a few megabytes at a time, in parallel."""
        with Workers(self.reader.workers) as workers:
            yield from workers.map(function, self.payloads(workers), lambda some: some.nbytes)

    def stream(self) -> Generator[Payloads, None, None]:
        """Yield all the records in order, read into memory by threads of its own."""
        with Workers(self.reader.workers) as workers:
            yield from extents.loaded(self.payloads(workers), workers)

    def decoded(self, names: tuple[str, ...]) -> Iterator[dict[str, Column]]:
        """Yield some features of all the records, in order."""
        return self.map(self.decoder.only(names).decode)

    def infer_schema(self) -> Decoder:
        """Infer what no manifest tells from every record of the files, and use that from now on."""
        reader = self.reader.stored
        if reader.given.needs_records:
            with Workers(reader.workers) as workers:
                records = View(reader).payloads(workers)
                reader.resolved = surveys.surveyed(reader.given, records, workers)
        return self.decoder

    def read_all(self, convert: surveys.Convert[Result]) -> list[Result]:
        """Decode and convert every record, in at least one part."""
        reader = self.reader
        with Workers(reader.workers) as workers:
            records = self.payloads(workers, holds_all=True)
            if not (self.is_whole and self.is_stored):  # it has its dataset's schema
                return surveys.convert_all(self.decoder, records, workers, convert)
            reader.resolved, parts = surveys.read_all(reader.given, records, workers, convert)
            return parts

    def fetch(self, index: random_access.Index) -> Payloads:
        """Read the records at a slice, a mask or a list of positions."""
        numbers = self.numbers_at(random_access.numbers_for(index, self.count_to))
        return self.reader.numbering.fetch(random_access.as_array(numbers))

    def fetch_one(self, position: int) -> Payloads:
        """Read the record at one position."""
        if not 0 <= position < self.count_to(position):
            return self.fetch([position])
        number = position if self._has_all else int(self.numbers()[position])
        return self.reader.numbering.fetch_one(number)
