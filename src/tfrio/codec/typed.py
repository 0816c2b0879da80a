"""The fast path of decoding, for Examples whose features are all known and of common types."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeAlias

from tfrio._core import results
from tfrio._core.typed import Batch, TypedDecoder
from tfrio.codec.decode import default_column, is_filler, with_default
from tfrio.columns.cast import cast
from tfrio.columns.column import Column, JoinedText
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, is_loose
from tfrio.schema.ragged import Record

if TYPE_CHECKING:
    import pyarrow as pa

    from tfrio._core.typed import Spec


# Decodes some records into a batch. Returns what holds their bytes, or None if they do not fit.
Feed: TypeAlias = Callable[[Batch], object | None]


def _native_dtype(stored: Feature, wanted: Feature) -> str | None:
    """Choose the dtype that the native loop decodes a feature to. None if it cannot."""
    have, want = str(stored.dtype), str(wanted.dtype)
    if wanted.sequence or is_loose(wanted) or 0 in (wanted.shape or ()):
        return None
    if stored.encoding is not None:
        return have if stored.encoding == "raw" and have not in ("bool", "bfloat16") else None
    return _listed_dtype(have, want)


@functools.lru_cache(256)
def _listed_dtype(have: str, want: str) -> str:
    kind = dtypes.kind_of(have)
    if dtypes.is_time(have) and dtypes.is_time(want):
        return have
    if kind == dtypes.kind_of(want) and want not in (*dtypes.FLOATS, *dtypes.COMPLEX):
        return want
    return dtypes.WIRE_DTYPES[kind]


def _has_zero_default(feature: Feature) -> bool:
    try:
        return feature.default is not None and is_filler(default_column(feature))
    except RowError:  # which is raised if a null needs the default
        return False


class KnownFeatures:
    """Decodes records straight into their final arrays, in one native call.

    Each method returns None if any record is unusual or does not fit. The general decoder then
    finds the result or the error, so this class has no errors of its own.

    Args:
        features: For each name, the feature as it is stored and as it is wanted.
        skip_unknown: Pass over other features.

    Raises:
        ValueError: Some feature needs the general decoder.
    """

    def __init__(self, features: Mapping[str, tuple[Feature, Feature]], skip_unknown: bool) -> None:
        specs: list[Spec] = []
        self._dtypes: list[str] = []
        self._unfinished: dict[str, Feature] = {}  # those that still need a cast or a default
        for name, (stored, wanted) in features.items():
            if (dtype := _native_dtype(stored, wanted)) is None:
                raise ValueError(f"{name!r} is not of a common type")
            kind = dtypes.BYTES_LIST if stored.encoding else dtypes.kind_of(dtype)
            fills = dtype == wanted.dtype and _has_zero_default(wanted)
            flags = dtype == "string", stored._unset_is_empty, fills
            specs.append((name, kind, dtypes.storage(dtype), wanted.shape or (), *flags))
            self._dtypes.append(dtype)
            if dtype != wanted.dtype or (wanted.default is not None and not fills):
                self._unfinished[name] = wanted
        self._decoder = TypedDecoder(specs, skip_unknown)

    def columns(self, feed: Feed) -> dict[str, Column] | None:
        """Decode to columns. Long bytes values still point into the records."""
        batch = self._decoder.start()
        if (owners := feed(batch)) is None:
            return None
        columns = results.columns(batch, self._dtypes, Column, JoinedText, owners)
        assert columns is not None
        try:
            for name, wanted in self._unfinished.items():
                columns[name] = with_default(cast(columns[name], str(wanted.dtype)), wanted)
        except RowError:
            return None
        return columns

    @functools.cached_property
    def _is_as_in_arrow(self) -> bool:
        from tfrio.columns.to_arrow import has_arrow_layout

        return not self._unfinished and all(map(has_arrow_layout, set(self._dtypes)))

    def arrow(self, feed: Feed, schema: pa.Schema) -> pa.RecordBatch | None:
        """Decode to a record batch, which must have this schema."""
        import pyarrow as pa

        if not self._is_as_in_arrow or feed(batch := self._decoder.start(True)) is None:
            return None
        return results.arrow(batch, lambda address: pa.RecordBatch._import_from_c(address, schema))

    def records(self, feed: Feed) -> list[Record] | None:
        """Decode each record to a dict."""
        if self._unfinished:
            return None
        batch = self._decoder.start()
        owners = feed(batch)
        return None if owners is None else results.records(batch)
