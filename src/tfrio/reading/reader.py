"""`Reader`: the files of a dataset, and what has been learnt of them. All its views share it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import numpy as np

from tfrio.parallel import Workers
from tfrio.reading import in_order
from tfrio.reading.decoder import Decoder
from tfrio.reading.decoding import surveys
from tfrio.reading.decoding.plan import DecodePlan
from tfrio.reading.decoding.resolver import Resolver
from tfrio.reading.files import DataFile, each_file, index_files, scanning
from tfrio.reading.filters import Filter
from tfrio.reading.folders.hive import Pruner
from tfrio.reading.payloads import Payloads
from tfrio.reading.random_access import Numbering
from tfrio.schema.ragged import Array
from tfrio.storage.stores.paths import Locator
from tfrio.system import ProcessLock

Result = TypeVar("Result")


class Reader:
    """Infers the schema and counts the records, each when it is first needed.

    Attributes:
        given: What the manifests and the user say of the features, before anything is inferred.
        all_files: The files before any folder was pruned.
        resolved: The plan for decoding the records, once it is known.
        workers: The most threads to use.
        locate: Resolves a path with the dataset's `storage_options`.
        pruner: What the files' Hive folders say of their records, if they lie in any.
    """

    is_stored = True  # whether its records are those of the files; see `steps.reader`

    def __init__(
        self,
        files: Sequence[DataFile],
        given: Resolver,
        workers: int,
        locate: Locator,
        pruner: Pruner | None = None,
    ) -> None:
        self.files, self.given, self.workers, self.locate = files, given, workers, locate
        self.pruner, self.all_files = pruner, files
        self.resolved: DecodePlan | None = None
        self.numbering = Numbering(files, workers)
        self._lock = ProcessLock()

    @property
    def fields(self) -> DecodePlan:
        """The plan: from the manifests, or else from the first records of a few files."""
        if self.resolved is None:
            with self._lock:
                if self.resolved is None and self.given.needs_records:
                    self.resolved = surveys.sampled(self.given, self.files)
                elif self.resolved is None:
                    self.resolved = self.given.resolve()
        return self.resolved

    @property
    def stored(self) -> Reader:
        """The reader of the records in the files."""
        return self

    @property
    def decoder(self) -> Decoder:
        """What turns the records into columns."""
        return self.fields

    def payloads(self, workers: Workers) -> Generator[Payloads, None, None]:
        """Yield all the records, in order."""
        return in_order.of_files(self.files, workers)

    def identity(self) -> list[object]:
        """Return JSON that identifies how the records are made from the stored ones."""
        return []

    def narrowed(self, test: Filter) -> Reader | None:
        """Return a reader of just the records that pass, if that costs less than testing each."""
        return None

    def stored_numbers(self, numbers: Array) -> Array:
        """Find the stored record that each of these comes from."""
        return numbers

    def of_files(self, files: Sequence[DataFile]) -> Reader:
        """Return a reader of some of the files. They alone decide a schema that is still open."""
        reader = Reader(files, self.given, self.workers, self.locate, self.pruner)
        reader.resolved, reader.all_files = self.resolved, self.all_files
        return reader

    def only(self, names: tuple[str, ...]) -> Reader:
        """Return a reader of the same records, with only these features."""
        plan = self.fields.only(names)
        reader = Reader(self.files, self.given.settled_as(plan), self.workers, self.locate)
        reader.resolved, reader.all_files = plan, self.all_files
        return reader

    def each_file(self, function: Callable[[DataFile], Result]) -> list[Result]:
        """Call a function for every file, in parallel."""
        return each_file(function, self.files, self.workers)

    @property
    def is_counted(self) -> bool:
        """Whether `count` would read nothing."""
        return all(file.listed_count is not None for file in self.files)

    def count(self, indexes: bool = False) -> int:
        """Count the records. Files that have to be read for it are indexed too, if asked."""
        uncounted = [file for file in self.files if file.listed_count is None]
        if indexes:
            index_files(uncounted, self.workers)
        elif uncounted:
            with scanning("Counting the records of", uncounted) as advance:
                each_file(lambda file: file.count(advance), uncounted, self.workers)
        return self.numbering.count_to(np.inf)

    @functools.cached_property
    def record_bytes(self) -> float:
        """The size of an average record. Saved states rely on how this is estimated."""
        largest = max(self.files, key=lambda file: file.size)
        if largest.is_compressed:
            return max(largest.first_record_bytes(), largest.size / max(largest.count(), 1), 16)
        return max(largest.size / max(largest.count(), 1), 16)
