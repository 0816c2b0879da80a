"""`Reader`: the files of a dataset, and what has been learnt of them. All its views share it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from tfrio.reading.decoding import surveys
from tfrio.reading.decoding.fields import Fields
from tfrio.reading.decoding.inference import Survey
from tfrio.reading.files import DataFile, each_file
from tfrio.reading.folders.hive import Pruner
from tfrio.reading.random_access import Numbering
from tfrio.storage.stores.paths import Locator
from tfrio.system import ProcessLock

Result = TypeVar("Result")


class Reader:
    """Infers the schema and counts the records, each when it is first needed.

    Attributes:
        given: What the manifests and the user say of the features, before anything is inferred.
        resolved: The features as they are read, once that is known.
        workers: The most threads to use.
        locate: Resolves a path with the dataset's `storage_options`.
        pruner: What the files' Hive folders say of their records, if they lie in any.
    """

    def __init__(
        self,
        files: Sequence[DataFile],
        given: Fields,
        workers: int,
        locate: Locator,
        pruner: Pruner | None = None,
    ) -> None:
        self.files, self.given, self.workers, self.locate = files, given, workers, locate
        self.pruner = pruner
        self.resolved: Fields | None = None
        self.numbering = Numbering(files)
        self._lock = ProcessLock()

    @property
    def fields(self) -> Fields:
        """The features: from the manifests, or else from the first records of a few files."""
        if self.resolved is None:
            with self._lock:
                if self.resolved is None and self.given.needs_records:
                    self.resolved = surveys.sampled(self.given, self.files)
                elif self.resolved is None:
                    self.resolved = self.given.inferred(Survey(is_whole=False))
        return self.resolved

    def of_files(self, files: Sequence[DataFile]) -> Reader:
        """A reader of some of the files. If the schema is not known yet, they alone decide it."""
        reader = Reader(files, self.given, self.workers, self.locate, self.pruner)
        reader.resolved = self.resolved
        return reader

    def each_file(self, function: Callable[[DataFile], Result]) -> list[Result]:
        """Call a function for every file, in parallel."""
        return each_file(function, self.files, self.workers)

    @property
    def is_counted(self) -> bool:
        """Whether `count` would read nothing."""
        return all(file.listed_count is not None for file in self.files)

    def count(self, indexes: bool = False) -> int:
        """The number of records. Files that have to be read for it are indexed too, if asked."""
        if not self.is_counted:
            self.each_file(lambda f: f.index() if indexes and f.listed_count is None else f.count())
        return self.numbering.count_to(np.inf)

    @functools.cached_property
    def record_bytes(self) -> float:
        """The size of an average record. Saved states rely on how this is estimated."""
        largest = max(self.files, key=lambda file: file.size)
        if largest.is_compressed:
            return max(largest.first_record_bytes(), largest.size / max(largest.count(), 1), 16)
        return max(largest.size / max(largest.count(), 1), 16)
