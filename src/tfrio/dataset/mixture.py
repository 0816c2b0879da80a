"""`mix`: one stream of records from several datasets."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Set
from typing import Unpack

from tfrio.dataset.dataset import Dataset
from tfrio.errors import SchemaError
from tfrio.schema.feature import Schema
from tfrio.schema.provenance import merge_provenance
from tfrio.training.loader import Loader, LoaderOptions
from tfrio.training.mixtures import MixedSource
from tfrio.training.sources import ViewSource


class Mixture:
    """Records from several datasets, in proportion to their weights. Made by `tfrio.mix`."""

    def __init__(self, source: MixedSource) -> None:
        self._source = source

    def __repr__(self) -> str:
        return f"<tfrio.Mixture: weights {self._source.weights}>"

    @property
    def schema(self) -> Schema:
        """The features of the mixed records."""
        return self._source.schema

    def batches(self, batch_size: int, **options: Unpack[LoaderOptions]) -> Loader:
        """Make a loader of the mixed records. The options are those of `Dataset.batches`.

        Without weights, an epoch has every record once. With weights, it ends when the first
        dataset has been read once, and the others go on from there in the next. Under `pack`, the
        weights are shares of the tokens.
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
        weights: One number for each, of any scale; a dataset with 0 is left out. By default every
            record comes once in an epoch.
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
    if not (all(isinstance(w, numbers.Real) and 0 <= w < math.inf for w in shares) and any(shares)):
        raise ValueError(f"weights must be finite, not negative and not all zero, but are {shares}")
    labels = [number for number, share in enumerate(shares) if share]
    origins = [listed[number]._origin for number in labels]
    stated = {name for origin in origins for name in origin.stated}
    merge_provenance((origin.provenance for origin in origins), stated)
    sources = [ViewSource(listed[n]._view, None, listed[n]._origin) for n in labels]
    if source_column is not None and not isinstance(source_column, str):
        raise TypeError(f"source_column must be a name, not {source_column!r}")
    if source_column in sources[0].schema:
        raise SchemaError(f"source_column={source_column!r} is already a feature's name")
    scaled = [float(shares[number] / max(shares)) for number in labels]
    return Mixture(MixedSource(sources, None if weights is None else scaled, labels, source_column))
