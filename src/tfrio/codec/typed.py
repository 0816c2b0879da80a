"""The fast path of decoding, for Examples whose features are all known and of common types."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tfrio._core.typed import TypedDecoder
from tfrio.codec.decode import default_column, is_filler, is_loose, with_default
from tfrio.columns.cast import cast
from tfrio.columns.column import Column, JoinedText
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature
from tfrio.schema.ragged import Array

if TYPE_CHECKING:
    from tfrio._core.typed import Spec


def _first_dtype(stored: Feature, wanted: Feature) -> str | None:
    """The dtype that the native loop decodes a feature to, or None if it cannot."""
    have, want = str(stored.dtype), str(wanted.dtype)
    if wanted.sequence or is_loose(wanted) or 0 in (wanted.shape or ()):
        return None
    if stored.encoding is not None:
        return have if stored.encoding == "raw" and have not in ("bool", "bfloat16") else None
    kind = dtypes.kind_of(have)
    if dtypes.is_time(have) and dtypes.is_time(want):
        return have
    if kind == dtypes.kind_of(want) and want not in (*dtypes.FLOATS, *dtypes.COMPLEX):
        return want
    return dtypes.WIRE_DTYPES[kind]


class KnownFeatures:
    """Decodes records straight into their final arrays.

    Each method gives None if any record is unusual or does not fit. The general decoder then finds
    the result or the error, so this class has no errors of its own.

    Args:
        features: For each name, the feature as it is stored and as it is wanted.
        skip_unknown: Pass over other features.
    """

    def __init__(self, features: Mapping[str, tuple[Feature, Feature]], skip_unknown: bool) -> None:
        self._steps: list[tuple[str, str, Feature]] = []
        specs: list[Spec] = []
        for name, (stored, wanted) in features.items():
            if (dtype := _first_dtype(stored, wanted)) is None:
                break
            kind = dtypes.BYTES_LIST if stored.encoding else dtypes.kind_of(dtype)
            storage, shape = dtypes.storage(dtype), wanted.shape or ()
            specs.append((name, kind, storage, shape, dtype == "string", stored._unset_is_empty))
            self._steps.append((name, dtype, wanted))
        try:
            usable = len(specs) == len(features)
            self._decoder = TypedDecoder(specs, skip_unknown) if usable else None
        except ValueError:  # no features, or a name that is not Unicode
            self._decoder = None
        self._is_final = all(f.dtype == dtype and f.default is None for _, dtype, f in self._steps)
        self._fills: dict[str, bool] = {}

    def _is_filled(self, name: str, dtype: str, wanted: Feature) -> bool:
        """Whether the feature's nulls come out of the decoder as its default."""
        if name not in self._fills:
            has_default = wanted.default is not None and wanted.dtype == dtype
            self._fills[name] = has_default and is_filler(default_column(wanted))
        return self._fills[name]

    def columns(self, payloads: Array, owners: object) -> dict[str, Column] | None:
        """The columns. Long bytes values still point into the payloads, which `owners` holds."""
        decoded = self._decoder and self._decoder.columns(payloads)
        if not decoded:
            return None
        columns = {}
        for (name, dtype, wanted), found in zip(self._steps, decoded):
            values, splits, valid, copies, offsets = found
            column = Column(dtype, values, splits, valid)
            if copies is not None and offsets is not None:
                column.owners = JoinedText(copies, None, values, offsets)
            elif copies is not None:
                column.owners = JoinedText(copies, owners)
            if valid is not None and self._is_filled(name, dtype, wanted):
                column.valid = None
            elif not self._is_final and (valid is not None or dtype != wanted.dtype):
                try:
                    column = with_default(cast(column, str(wanted.dtype)), wanted)
                except RowError:
                    return None
            columns[name] = column
        return columns

    def records(self, payloads: Array) -> list[dict[str, object]] | None:
        """Each record as a dict."""
        return self._decoder.records(payloads) if self._decoder and self._is_final else None
