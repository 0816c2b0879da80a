"""`mix`: one stream of records from several datasets."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Unpack

from tfrio.columns.to_numpy import may_be_null
from tfrio.dataset.dataset import Dataset
from tfrio.errors import SchemaError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, merge_shapes
from tfrio.training.loader import Loader, LoaderOptions
from tfrio.training.sources import MixedSource, ViewSource


def _joint_feature(name: str, first: Feature, second: Feature) -> Feature:
    both = {str(first.dtype), str(second.dtype)}
    dtype = first.dtype if len(both) == 1 else None
    if dtype is None and any(both <= set(kind) for kind in (dtypes.INTEGERS, dtypes.TEXT)):
        dtype = dtypes.promote(*both)
    shape = first.shape
    if first.shape != second.shape:
        shape = (
            merge_shapes(first.shape, second.shape, freely=False) if not first.sequence else None
        )
    is_alike = first.shape == second.shape or (shape is not None and None not in shape[1:])
    if dtype is None or not is_alike or first.sequence != second.sequence:
        raise SchemaError(
            f"feature {name!r} is {first!r} in one dataset and {second!r} in another, so they "
            "cannot be mixed; state one type in schema=, or leave it out with columns="
        )
    nullable = may_be_null(first) or may_be_null(second)
    names = first.class_names if first.class_names == second.class_names else None
    return dataclasses.replace(
        first, dtype=dtype, shape=shape, default=None, nullable=nullable, class_names=names
    )


def _joint_schema(schemas: Sequence[Schema]) -> Schema:
    features = dict(schemas[0])
    for schema in schemas[1:]:
        if odd := sorted(set(schema) ^ set(features)):
            raise SchemaError(
                f"only some of the datasets have {', '.join(map(repr, odd))}, so they cannot be "
                "mixed; read the features that they share, with columns="
            )
        features = {name: _joint_feature(name, features[name], schema[name]) for name in features}
    return Schema(features)


class Mixture:
    """Records from several datasets, in proportion to their weights. Made by `tfrio.mix`."""

    def __init__(self, source: MixedSource) -> None:
        self._source = source

    def __repr__(self) -> str:
        return f"<tfrio.Mixture: weights {self._source.identity()['weights']}>"

    @property
    def schema(self) -> Schema:
        """The features of the mixed records."""
        return self._source.schema

    def batches(self, batch_size: int, **options: Unpack[LoaderOptions]) -> Loader:
        """Batches of the mixed records. The options are those of `Dataset.batches`.

        `shuffle` applies within each dataset. Under `pack`, the weights are shares of the tokens.
        With `epochs=None` each dataset repeats by itself; otherwise a pass ends when the first
        has been read so many times.
        """
        return Loader(self._source, batch_size, **options)


def mix(
    datasets: Iterable[Dataset],
    weights: Iterable[float] | None = None,
    *,
    source_column: str | None = None,
) -> Mixture:
    """Take records from each dataset in proportion to its weight, in an order fixed by the seed.

    Args:
        datasets: Datasets or views with the same features.
        weights: One number for each, of any scale; equal by default. A dataset with 0 is left out.
        source_column: The name of an extra feature, with each record's position in `datasets`.
    """
    if isinstance(datasets, Mapping | Set) or isinstance(weights, Mapping | Set):
        raise TypeError("mix takes a list of datasets, and a list of weights in the same order")
    listed = [] if isinstance(datasets, Dataset) else list(datasets)
    if not listed or not all(isinstance(dataset, Dataset) for dataset in listed):
        raise TypeError("mix takes a list of one or more datasets, each from tfrio.read")
    shares = [1] * len(listed) if weights is None else list(weights)
    if len(shares) != len(listed):
        raise ValueError(f"there are {len(listed)} datasets, but {len(shares)} weights")
    if not all(isinstance(w, numbers.Real) and 0 <= w < math.inf for w in shares) or not any(
        shares
    ):
        raise ValueError(f"weights must be finite, not negative and not all zero, but are {shares}")
    labels = [number for number, share in enumerate(shares) if share]
    sources = [ViewSource(listed[number]._view) for number in labels]
    if source_column is not None and not isinstance(source_column, str):
        raise TypeError(f"source_column must be a name, not {source_column!r}")
    if source_column in sources[0].schema:
        raise SchemaError(f"source_column={source_column!r} is already a feature's name")
    scaled = [float(shares[number] / max(shares)) for number in labels]
    return Mixture(MixedSource(sources, scaled, labels, source_column, _joint_schema))
