"""Rows of different lengths, as users see them."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
# What users get. The values' types depend on the schema, which a type checker cannot know.
Record: TypeAlias = dict[str, Any]


def splits_from(lengths: Any) -> Array:
    """Return the row splits for rows of these lengths."""
    splits = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=splits[1:])
    return splits


def row_in(splits: Array, item: int) -> int:
    """Return the row that holds an item."""
    return int(np.searchsorted(splits, item, "right")) - 1


def take_rows(splits: Array, rows: Array) -> tuple[Array, Array]:
    """Return the splits of the chosen rows, and the positions of their values."""
    starts = splits[:-1][rows]
    lengths = splits[1:][rows] - starts
    taken = splits_from(lengths)
    return taken, np.repeat(starts - taken[:-1], lengths) + np.arange(taken[-1])


class Ragged(np.lib.mixins.NDArrayOperatorsMixin):
    """Rows of different lengths: row `i` is `values[row_splits[i]:row_splits[i + 1]]`.

    Arithmetic and NumPy's ufuncs apply to each value, with a number or an equally split `Ragged`.

    Attributes:
        values: All rows end to end. Itself a `Ragged` when the items vary in length too.
        row_splits: int64, one longer than the number of rows, starting at 0.
        mask: None, or True for each row that is null. A null row is not an empty row.
    """

    __module__ = "tfrio"
    __slots__ = ("mask", "row_splits", "values")
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    def __init__(self, values: Any, row_splits: Any, mask: Any = None) -> None:
        self.values: Any = values if isinstance(values, Ragged) else np.asanyarray(values)
        self.row_splits: Array = np.asarray(row_splits, np.int64)
        self.mask: Array | None = None if mask is None else np.asarray(mask, bool)
        splits = self.row_splits
        rises = splits.ndim == 1 and len(splits) and not (splits[1:] < splits[:-1]).any()
        if not rises or splits[0] != 0 or splits[-1] != len(self.values):
            raise ValueError(
                f"row_splits must rise from 0 to the number of values ({len(self.values)}), "
                f"but is {splits}"
            )
        if self.mask is not None and self.mask.shape != (len(self),):
            raise ValueError(f"mask must have one entry for each of the {len(self)} rows")

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values."""
        dtype: np.dtype[Any] = self.values.dtype
        return dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The shape, with None for each dimension that varies."""
        return (len(self), None, *self.values.shape[1:])

    @property
    def lengths(self) -> Array:
        """The length of each row; 0 for a null."""
        return self.row_splits[1:] - self.row_splits[:-1]

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __getitem__(self, index: Any) -> Any:
        """Return one row (None if it is null), or a `Ragged` for a slice, indices or a mask.

        Further indices apply inside each row: `rows[:, -5:]` keeps the last five values of each.
        """
        if not isinstance(index, tuple):
            return self._pick(index)
        if (dots := next((n for n, part in enumerate(index) if part is ...), None)) is not None:
            whole = (slice(None),) * (len(self.shape) - len(index) + 1)
            index = (*index[:dots], *whole, *index[dots + 1 :])
        if len(index) < 2:
            return self._pick(index[0] if index else slice(None))
        if not isinstance(index[0], slice) and not np.ndim(index[0]):
            row = self._pick(index[0])
            return None if row is None else row[index[1:]]
        picked = self._pick(index[:2])
        inner = slice(None), *index[2:]
        if not isinstance(index[1], slice):
            return picked[inner]
        picked.values = picked.values[inner]
        return picked

    def _pick(self, index: Any) -> Any:
        """Index the rows or, for a pair, the rows and the values in each."""
        if isinstance(index, tuple):
            return self._pick(index[0])._pick_in_rows(index[1])
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if step == 1:
                splits = self.row_splits[start : max(start, stop) + 1]
                mask = None if self.mask is None else self.mask[index]
                return Ragged(self.values[splits[0] : splits[-1]], splits - splits[0], mask)
            rows = np.arange(start, stop, step)
        elif np.ndim(index):
            rows = np.asarray(index) if len(index) else np.zeros(0, np.int64)
        else:
            row = operator.index(index)
            if not -len(self) <= row < len(self):
                raise IndexError(f"row {row} is out of range for {len(self)} rows")
            row %= len(self)
            if self.mask is not None and self.mask[row]:
                return None
            return self.values[self.row_splits[row] : self.row_splits[row + 1]]
        splits, positions = take_rows(self.row_splits, rows)
        mask = None if self.mask is None else self.mask[rows]
        return Ragged(self.values[positions], splits, mask)

    def _pick_in_rows(self, index: Any) -> Any:
        starts, lengths = self.row_splits[:-1], self.lengths
        if not isinstance(index, slice):
            item = operator.index(index)
            if (short := (item >= lengths) | (item < -lengths)).any():
                raise IndexError(
                    f"row {int(short.argmax())} has no value at {item}; a slice takes what there is"
                )
            return self.values[starts + (item if item >= 0 else lengths + item)]
        distinct, which = np.unique(lengths, return_inverse=True)
        ranges = [range(length)[index] for length in distinct.tolist()]
        firsts = np.array([each.start for each in ranges], np.int64)[which]
        counts = np.array([len(each) for each in ranges], np.int64)[which]
        splits = splits_from(counts)
        steps = np.arange(splits[-1]) - splits[:-1].repeat(counts)
        positions = (starts + firsts).repeat(counts) + steps * (index.step or 1)
        return Ragged(self.values[positions], splits, self.mask)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        # `rows += 1` makes new values, as a batch's may be read-only.
        is_ours = options.pop("out", (self,))[0] is self
        if method != "__call__" or ufunc.nout != 1 or ufunc.signature or not is_ours:
            return NotImplemented
        masks, operands = [], []
        for operand in inputs:
            if isinstance(operand, Ragged):
                if not np.array_equal(operand.row_splits, self.row_splits):
                    raise ValueError("the rows of the two Ragged values differ in length")
                masks += [] if operand.mask is None else [operand.mask]
            elif np.ndim(operand) > self.shape[::-1].index(None):
                return NotImplemented  # it could have an entry for each row, or for each value
            operands.append(operand.values if isinstance(operand, Ragged) else operand)
        mask = np.logical_or.reduce(masks) if masks else None
        return Ragged(ufunc(*operands, **options), self.row_splits, mask)

    def to_list(self) -> list[Any]:
        """Convert to nested Python lists, with None for null rows."""
        items = self.values.to_list() if isinstance(self.values, Ragged) else self.values.tolist()
        splits = self.row_splits.tolist()
        nulls = [False] * len(self) if self.mask is None else self.mask.tolist()
        return [None if null else items[a:b] for a, b, null in zip(splits, splits[1:], nulls)]

    def to_padded(
        self, length: int | None = None, *, pad_value: Any = None, truncate: bool = False
    ) -> Array:
        """Pad the rows on the right, to a dense array, or a masked one if there is a `mask`.

        Args:
            length: The width; by default that of the longest row.
            pad_value: By default zero, or the empty string.
            truncate: Cut rows that are longer than `length`, instead of raising.
        """
        values = self.values
        if isinstance(values, Ragged):
            values = values.to_padded(pad_value=pad_value)
        lengths = self.lengths
        longest = int(lengths.max(initial=0))
        width = longest if length is None else length
        if longest > width:
            if not truncate:
                raise ValueError(
                    f"row {int(lengths.argmax())} has {longest} values, more than {width}; "
                    "pad to a greater length, or pass truncate=True"
                )
            values = values[np.arange(len(values)) - self.row_splits[:-1].repeat(lengths) < width]
        padded = np.zeros((len(self), width, *values.shape[1:]), values.dtype)
        if pad_value is None and values.dtype == object:
            pad_value = "" if values.size and isinstance(values.flat[0], str) else b""
        if pad_value is not None:
            check_pad_value(pad_value, values.dtype)
            padded.fill(pad_value)
        padded[np.arange(width) < lengths[:, None]] = values
        return padded if self.mask is None else masked_rows(padded, self.mask)

    def to(self, *args: object, **options: object) -> Ragged:
        """Convert to PyTorch tensors, moved as by `torch.Tensor.to`: `rows.to("cuda")`."""
        from tfrio.frameworks.torch_ragged import moved

        return moved(self, lambda tensor: tensor.to(*args, **options))

    def pin_memory(self) -> Ragged:
        """Convert to tensors in pinned memory, as `DataLoader(pin_memory=True)` asks for."""
        from tfrio.frameworks.torch_ragged import moved

        return moved(self, lambda tensor: tensor.pin_memory())

    def __repr__(self) -> str:
        rows = [str(row if row is None else _abridged(row)) for row in self[:4]]
        more = ", ..." if len(self) > 4 else ""
        return f"Ragged([{', '.join(rows)}{more}], rows={len(self)}, dtype={self.dtype})"


def check_pad_value(value: Any, dtype: np.dtype[Any]) -> None:
    """Raise if filling integers with this value would change it."""
    if dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if isinstance(value, str | bytes) or not (low <= value <= high and value % 1 == 0):
            raise ValueError(f"pad_value {value!r} does not fit {dtype}")


def _abridged(row: Any) -> str:
    if isinstance(row, Ragged):
        return repr(row)
    return np.array2string(row, threshold=8, separator=", ").replace("\n", "")


def masked_rows(values: Array, nulls: Array) -> Array:
    """Mask every entry of each null row."""
    mask = np.empty(values.shape, bool)
    mask[...] = nulls.reshape(nulls.shape + (1,) * (values.ndim - nulls.ndim))
    return np.ma.MaskedArray(values, mask)
