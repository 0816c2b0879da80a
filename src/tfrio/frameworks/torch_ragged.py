"""A `Ragged` whose arrays are PyTorch tensors, as `to_torch()` and `Ragged.to` give."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tfrio.schema.ragged import Array, Ragged


def to_tensor(array: Array) -> torch.Tensor:
    """Make a tensor that shares the array's memory, unless the array is flipped or read-only."""
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array.view("int64") if array.dtype.kind in "mM" else array)


def moved(rows: Ragged, move: Callable[[torch.Tensor], torch.Tensor]) -> Ragged:
    """Apply `move` to the rows' values, as a tensor. Text stays as it is."""
    if not isinstance(rows, TensorRagged) and rows.dtype == object:
        return rows

    def tensor(array: Array) -> torch.Tensor:
        return array if isinstance(array, torch.Tensor) else to_tensor(array)

    is_nested = isinstance(rows.values, Ragged)
    values = moved(rows.values, move) if is_nested else move(tensor(rows.values))
    leaf = values
    while isinstance(leaf, Ragged):
        leaf = leaf.values

    def beside(array: Array) -> torch.Tensor:
        """Move an array to the values' device, keeping its dtype."""
        result = tensor(array).to(leaf.device)
        return result.pin_memory() if leaf.is_pinned() else result

    mask = None if rows.mask is None else beside(rows.mask)
    return TensorRagged(values, beside(rows.row_splits), mask)


class TensorRagged(Ragged):
    """Its `values`, `row_splits`, `lengths` and padded form are tensors on one device."""

    __slots__ = ()

    def __init__(self, values: object, row_splits: torch.Tensor, mask: torch.Tensor) -> None:
        self.values, self.row_splits, self.mask = values, row_splits, mask

    def _pick(self, index: Any) -> Any:
        """Index the rows, by picking the values on their device."""
        positions = self._positions()[index.cpu().numpy() if torch.is_tensor(index) else index]
        if not isinstance(positions, Ragged):
            return None if positions is None else self.values[self._beside(positions)]
        mask = None if positions.mask is None else self._beside(positions.mask)
        values = self.values[self._beside(positions.values)]
        return TensorRagged(values, self._beside(positions.row_splits), mask)

    def _beside(self, array: Array) -> torch.Tensor:
        return torch.as_tensor(array).to(torch.as_tensor(self.row_splits).device)

    def _positions(self) -> Ragged:
        """Return the position of each value, as NumPy rows."""
        splits, mask = (
            None if part is None else torch.as_tensor(part).cpu().numpy()
            for part in (self.row_splits, self.mask)
        )
        return Ragged(torch.arange(len(self.values)).numpy(), splits, mask)

    def to_padded(
        self, length: int | None = None, *, pad_value: object = None, truncate: bool = False
    ) -> torch.Tensor:
        """Make a dense tensor, padded on the right. A null row is all padding."""
        values = self.values
        if isinstance(values, Ragged):
            values = values.to_padded(pad_value=pad_value)
        rows = self._positions()
        rows.mask = None
        padding = values.new_full((1, *values.shape[1:]), pad_value or 0)
        taken = rows.to_padded(length, pad_value=len(values), truncate=truncate)
        return torch.cat([values, padding])[self._beside(taken)]

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, row_splits={self.row_splits!r})"
