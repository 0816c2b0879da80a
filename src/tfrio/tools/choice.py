"""Apply `explode`, `where`, `sample_fraction` and `limit`, in that order."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

from tfrio.conditions.parser import Condition, names_in, parse
from tfrio.dataset.dataset import Dataset
from tfrio.dataset.read import read
from tfrio.errors import whole_number
from tfrio.schema.feature import covers


@dataclasses.dataclass(frozen=True)
class Choice:
    """Say which of an input's records to use. It is false if that is all of them."""

    where: Condition | None = None
    fraction: float | None = None
    limit: int | None = None
    seed: int = 0

    @classmethod
    def of(
        cls, where: str | None, sample_fraction: float | None, limit: int | None, seed: int
    ) -> Choice:
        """Check what a user gave."""
        if not isinstance(where, str | None):
            raise TypeError(
                f"where must be text, such as 'label > 0', not a {type(where).__name__}; for an "
                "expression or a function, write a view made by Dataset.filter"
            )
        share = 1 if sample_fraction is None else sample_fraction
        if not isinstance(share, numbers.Real) or not 0 <= share <= 1:
            raise ValueError(f"sample_fraction must be a number from 0 to 1, not {share!r}")
        return cls(
            None if where is None else parse(where),
            sample_fraction,
            None if limit is None else whole_number("limit", limit, 0),
            0 if sample_fraction is None else whole_number("seed", seed, 0),
        )

    def __bool__(self) -> bool:
        return (self.where, self.fraction, self.limit) != (None, None, None)

    @property
    def names(self) -> list[str]:
        """The features that the condition needs."""
        return [] if self.where is None else names_in(self.where)

    def to_read(self, columns: Sequence[str] | None) -> list[str] | None:
        """Add the columns that the condition needs to those that are wanted."""
        if columns is None:
            return None
        return [*columns, *(n for n in self.names if not any(covers(c, n) for c in columns))]

    def apply(self, dataset: Dataset, columns: Sequence[str] | None = None) -> Dataset:
        """Return a view of the chosen records, with only these columns."""
        if self.where is not None:
            from tfrio.columns.to_arrow import arrow_type
            from tfrio.conditions.expressions import to_expression

            schema = dataset.schema
            kinds = {name: arrow_type(feature) for name, feature in schema.items()}
            dataset = dataset.filter(to_expression(self.where, kinds, schema))
        if self.fraction is not None:
            dataset = dataset.sample(self.fraction, seed=self.seed)
        if self.limit is not None:
            dataset = dataset.select(slice(self.limit))
        is_wider = columns is not None and self.to_read(columns) != list(columns)
        return dataset.map({}, columns=columns) if is_wider else dataset


def read_exploded(
    paths: object, explode: Sequence[str] | None, columns: Sequence[str] | None, **options: Any
) -> Dataset:
    """Open a dataset as `read` does, with a record for each item of the lists in `explode`."""
    if not explode:
        return read(paths, columns=columns, **options)
    if columns is None:
        return read(paths, **options).explode(explode)
    # Lists that are left out still decide how often the other features repeat.
    unwanted = [n for n in explode if not any(covers(n, c) or covers(c, n) for c in columns)]
    items = read(paths, columns=[*columns, *unwanted], **options).explode(explode)
    return items.map({}, columns=columns) if unwanted else items
