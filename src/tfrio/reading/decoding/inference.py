"""Note what the records hold, for features that no manifest describes."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Mapping

from tfrio.codec import decode
from tfrio.codec.decode import Cells
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.feature import Shape, merge_shapes
from tfrio.schema.ragged import Array


@dataclasses.dataclass
class Observed:
    """What the records so far have held under one name."""

    present: int = 0
    dtype: str | None = None  # of its values
    hint: str | None = None  # from the kind of its empty lists
    sequence: bool = False
    shapes: list[Shape | None] = dataclasses.field(default_factory=list)  # none, or the widest

    def add(self, cells: Cells) -> None:
        """Note more values. Raises RowError if they cannot join the earlier ones."""
        track, flat, counts = cells.track, cells.flat, cells.counts
        if self.present and self.sequence != (track.steps is not None):
            raise RowError("it is a context feature in some records and a feature list in others")
        self.sequence = track.steps is not None
        if cells.valid is not None:
            counts = counts[cells.valid]
        self.present += len(counts) if track.steps is None else int((track.steps >= 0).sum())
        kinds = [kind for kind in dtypes.WIRE_DTYPES if track.seen >> kind & 1]
        self.hint = self.hint or (dtypes.WIRE_DTYPES[kinds[0]] if kinds else None)
        self.dtype = self.dtype or flat.dtype
        if not len(counts):
            return
        if cells.shapes is not None:
            shape = _tensor_shape(*cells.shapes)
        else:
            count = int(counts[0])
            shape = (
                (None,) if not count or (counts != count).any() else () if count == 1 else (count,)
            )
        freely = cells.shapes is not None
        self.shapes = [merge_shapes((self.shapes or [shape])[0], shape, freely=freely)]


def _tensor_shape(ranks: Array, dims: Array) -> Shape | None:
    if (ranks != ranks[0]).any():
        return None
    table = dims.reshape(len(ranks), ranks[0])
    return tuple(int(axis[0]) if (axis == axis[0]).all() else None for axis in table.T)


class Survey:
    """Counts what records hold. `is_whole` says that it has seen all of them."""

    def __init__(self, is_whole: bool) -> None:
        self.is_whole = is_whole
        self.rows = 0
        self.names: set[str] = set()
        self.features: dict[str, Observed] = {}

    def add(
        self, unpacked: Mapping[str, Cells | None], rows: int, converted: Container[str]
    ) -> None:
        """Note more records, with None for a feature that was not chosen. Raises RowError."""
        self.rows += rows
        for name, cells in unpacked.items():
            self.names.add(name)
            if cells is None:
                continue
            observed = self.features.setdefault(name, Observed())
            try:
                had, got = observed.dtype, cells.flat.dtype
                if had and got and had != got and name not in converted:
                    cell = int((cells.counts > 0).argmax())
                    raise RowError(
                        f"expected {had} values, like those before, got {got}; state the "
                        "feature's type in schema=, or leave it out with columns=",
                        cells.track.row_of(cell),
                    )
                observed.add(cells)
            except RowError as error:
                raise decode.named(name, error) from None
