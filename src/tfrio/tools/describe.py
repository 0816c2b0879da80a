"""What `tfrio info` says of a dataset."""

from __future__ import annotations

from typing import NamedTuple

from tfrio.dataset.dataset import Dataset, view_of
from tfrio.errors import SchemaError
from tfrio.schema.feature import Schema


class FileInfo(NamedTuple):
    """One file. Its count is None if it was not taken."""

    path: str
    size: int
    records: int | None
    compression: str | None


class Description(NamedTuple):
    """A dataset. If its records are not Examples of one schema, `failure` says why."""

    files: list[FileInfo]
    records: int | None
    schema: Schema
    schema_from: str  # "manifest", "features.json", "all records" or "first records"
    failure: str | None


def describe(dataset: Dataset, sample: bool) -> Description:
    """What no manifest tells is found from every record, or with `sample` from the first few."""
    origin = "first records" if sample else "all records"
    view = view_of(dataset)
    origin = origin if view.reader.given.needs_records else view.reader.given.described_by
    try:
        schema, failure = dataset.schema if sample else dataset.infer_schema(), None
    except SchemaError as error:
        schema, failure = Schema(), str(error)
    files = view.reader.each_file(
        lambda file: FileInfo(
            file.file.name,
            file.size,
            file.listed_count if sample else file.count(),
            file.file.compression(),
        )
    )
    counts = [file.records for file in files] if view.is_whole else [view.count()]
    records = None if None in counts else sum(filter(None, counts))
    return Description(files, records, schema, origin, failure)
