"""Decode a feature from the names of Hive folders, such as `country` from `country=FR/`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from tfrio.codec.decode import with_default
from tfrio.columns.cast import cast
from tfrio.columns.column import Column, concat, text_column
from tfrio.errors import RowError, SchemaError
from tfrio.reading.payloads import Origins
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature


def parsed(name: str, texts: Sequence[str | None], dtype: str | None) -> Column:
    """Parse folders' values as this dtype, or as one that suits them all. Raises SchemaError."""
    valid = np.array([text is not None for text in texts], bool)
    encoded = [(text or "").encode(errors="surrogateescape") for text in texts]
    as_bytes = text_column("bytes", encoded).replace(valid=None if valid.all() else valid)
    try:
        as_text = as_bytes if dtype == "bytes" else cast(as_bytes, "string")
    except RowError:
        if dtype is not None:
            raise SchemaError(f"a folder's value of {name!r} is not text; state 'bytes'") from None
        return as_bytes
    if dtype in dtypes.TEXT:
        return as_text

    from tfrio.columns.from_arrow import arrow_parts
    from tfrio.formats.partition_columns import typed_values

    is_count = dtype is not None and dtype.startswith("time")  # durations and times of day
    kind = "int64" if is_count else dtype and dtype.replace("date64", "datetime64")
    try:
        values = typed_values(name, texts, kind, lambda row: f"the folder {name}={texts[row]}")
        column = arrow_parts(name, values)[name][0].column
        if dtype is not None:
            return cast(column, dtype)
    except SchemaError:
        raise
    except (RowError, ValueError) as error:
        why = error.problem if isinstance(error, RowError) else error
        raise SchemaError(f"feature {name!r}, in the names of the folders: {why}") from None
    # Text stays text where a type would make two folders one, as it would `1.1` and `1.10`.
    is_lossless = len(values.drop_null().unique()) == len(set(texts) - {None})
    return column if column.dtype and is_lossless else as_text


def is_one_value(feature: Feature) -> bool:
    """Tell whether a folder's name could stand for a value of this feature."""
    return not (feature.shape or feature.sequence or feature.encoding)


@dataclasses.dataclass(eq=False)
class FolderColumn:
    """Gives its folder's value to each record that has none of its own."""

    name: str
    texts: Mapping[str, str | None]  # the value for each file, by the file's name
    in_every_file: bool
    feature: Feature = dataclasses.field(default_factory=Feature)  # once `typed` has settled it
    is_held: bool = False  # whether some records have the feature themselves

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "_values"}

    def typed(self, known: Feature) -> FolderColumn:
        """Return a copy whose type is `known`, completed from the folders' names."""
        if not is_one_value(known):
            raise SchemaError(f"{self.name!r} is one value in a folder's name, not {known!r}")
        values = parsed(self.name, list(dict.fromkeys(self.texts.values())), known.dtype)
        has_nulls = not self.in_every_file or (values.valid is not None and not values.valid.all())
        nullable = known.nullable or has_nulls
        feature = dataclasses.replace(known, dtype=values.dtype, shape=(), nullable=nullable)
        return dataclasses.replace(self, feature=feature)

    @functools.cached_property
    def _numbers(self) -> dict[str | None, int]:
        return {text: n for n, text in enumerate(dict.fromkeys([None, *self.texts.values()]))}

    @functools.cached_property
    def _values(self) -> Column:
        return parsed(self.name, list(self._numbers), self.feature.dtype)

    def filled(self, own: Column, origins: Origins) -> Column:
        """Fill the nulls in the records' own column with their folders' values."""
        if own.valid is None or own.valid.all():
            return own
        by_file = [self._numbers[self.texts.get(file)] for file in origins.names]
        numbers = np.array(by_file)[origins.files]
        if numbers[~own.valid].any():
            rows = np.where(own.valid, np.arange(len(own)), len(own) + numbers)
            own = concat([own, self._values]).take(rows)
            own.valid = None if own.valid is None or own.valid.all() else own.valid
        return with_default(own, self.feature)
