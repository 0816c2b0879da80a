"""Read `.npy` and `.npz` files a few megabytes at a time, and never unpickle them."""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import math
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from tfrio.columns.column import batch_bytes
from tfrio.columns.tables import Table
from tfrio.errors import SchemaError
from tfrio.formats.stored import Input, Passed, StoredFile
from tfrio.schema.feature import lineage
from tfrio.schema.ragged import Array

_MAGIC = b"\x93NUMPY"
_NUMBERED = re.compile(r"[-_. ]*([0-9]+)(?:-of-([0-9]+))?$")
_BLOCK_BYTES = 4 << 20
_LONGEST_HEADER = 1 << 20


class _StoredArray:
    # magic (6) | version (2) | header length (2, or 4 from version 2) | a dict literal | values
    def __init__(self, file: IO[bytes], size: int, name: str, path: str | None) -> None:
        self._file, self.name, self._path = file, name, path
        start = file.read(8)
        try:
            if not start.startswith(_MAGIC):
                raise ValueError("it does not start like one")
            length = int.from_bytes(file.read(2 if start[6] == 1 else 4), "little")
            text = file.read(min(length, _LONGEST_HEADER))
            header = ast.literal_eval(text.decode("utf-8" if start[6] > 2 else "latin-1"))
            self.dtype = np.lib.format.descr_to_dtype(header["descr"])
            self.shape: tuple[int, ...] = tuple(header["shape"])
            self._is_fortran = bool(header["fortran_order"]) and len(self.shape) > 1
            if not all(type(dim) is int and dim >= 0 for dim in self.shape):
                raise ValueError(f"its shape is {self.shape}")
        except (ValueError, TypeError, LookupError, SyntaxError, RecursionError) as error:
            raise SchemaError(f"{name} is not a NumPy array: {error}") from None
        if self.dtype.hasobject:
            raise SchemaError(
                f"{name} holds pickled objects, and loading those can run any code; if you trust "
                "the file, load it yourself and pass the values to tfrio.write"
            )
        if not self.shape:
            raise SchemaError(f"{name} is one value, with no rows; leave it out with columns=")
        self._offset = file.tell()
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        wanted = self._offset + self.shape[0] * self.row_bytes
        if size != wanted:
            why = "it is cut short" if size < wanted else "were several arrays saved to it?"
            raise SchemaError(f"{name} has {size} bytes, but its header says {wanted}: {why}")

    def rows(self, start: int, stop: int) -> Array:
        shape = (stop - start, *self.shape[1:])
        if not shape[0] * self.row_bytes:
            return np.zeros(shape, self.dtype)
        if self._is_fortran:
            return np.array(self._mapped[start:stop])
        self._file.seek(self._offset + start * self.row_bytes)
        return np.frombuffer(self._file.read(shape[0] * self.row_bytes), self.dtype).reshape(shape)

    @functools.cached_property
    def _mapped(self) -> Array:
        """The file in memory, since in column order each row is spread over all of it."""
        if self._path is not None:
            return np.memmap(self._path, self.dtype, "r", self._offset, self.shape, "F")
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(self._file, copy)
            copy.flush()
            return np.memmap(copy, self.dtype, "r", 0, self.shape, "F")


def _is_archive(file: StoredFile) -> bool:
    with file.open(read_ahead=False) as opened:
        return opened.read(2) == b"PK"


def _stem(file: StoredFile) -> str:
    return re.sub(r"(?i)\.np[yz]$|^<open file>$", "", re.split(r"[/\\]", file.name)[-1]) or "data"


def _row_groups(
    files: Sequence[StoredFile], columns: Sequence[str], is_one_array: bool
) -> list[dict[str | None, StoredFile]]:
    """Group the files that hold the same rows, by feature. An archive names its own features."""
    archives = list(map(_is_archive, files))
    if all(archives):
        return [{None: file} for file in files]
    if any(archives):
        raise SchemaError("cannot join .npy files with .npz files; convert them apart")
    bases = [_NUMBERED.sub("", _stem(file)) or "data" for file in files]
    stems = collections.defaultdict(list)
    for file, base in zip(files, bases):
        stems[base].append(_stem(file))
    series: dict[str | None, list[StoredFile]] = {}
    for file, base in zip(files, bases):
        is_part = len(stems[base]) > 1 and not any(c != base and c in stems[base] for c in columns)
        series.setdefault(base if is_part else _stem(file), []).append(file)
    numbers = {}
    for name, parts in series.items():
        matches = [_NUMBERED.search(_stem(file)) for file in parts]
        numbers[name] = [int(match[1]) if match else -1 for match in matches]
        if len(set(map(_stem, parts))) > 1 and not (name in columns or is_one_array):
            _check_numbering(str(name), parts, numbers[name], matches[0] and matches[0][2])
    counts = {name: len(parts) for name, parts in series.items()}
    if len(set(counts.values())) > 1:
        raise SchemaError(f"each feature needs the same number of .npy files, but got {counts}")
    if len({tuple(np.argsort(each, kind="stable")) for each in numbers.values()}) > 1:
        raise SchemaError(f"the features' .npy files must come in one order, but got {numbers}")
    return [dict(zip(series, parts)) for parts in zip(*series.values())]


def _check_numbering(
    name: str, parts: Sequence[StoredFile], numbers: list[int], total: str | None
) -> None:
    """Raise unless the numbers run on from 0 or 1: `B2` and `B3` may be bands, or parts of `B`."""
    count, first = len(set(numbers)), min(numbers)
    if first not in (0, 1) or max(numbers) != first + count - 1 or int(total or count) != count:
        stems = list(dict.fromkeys(map(_stem, parts)))
        raise SchemaError(
            f"{stems[0]}.npy and {stems[1]}.npy could be two features, or parts of one feature, "
            f"{name!r}, of which some are missing. Name the features to write: "
            f"columns={stems[:8]}{' and so on' * (len(stems) > 8)} or columns={[name]}"
        )


def _checked(slices: Any) -> dict[str, slice | int]:
    if not isinstance(slices, Mapping):
        raise TypeError(f"slices must map names to slices or integers, not be {slices!r}")
    for name, cut in slices.items():
        ends = (cut.start, cut.stop, cut.step) if isinstance(cut, slice) else (cut,)
        if cut is None or not all(end is None or hasattr(end, "__index__") for end in ends):
            raise TypeError(f"slices must map names to slices or integers: {name!r}: {cut!r}")
    return dict(slices)


def _cut(columns: dict[str, Array], slices: Mapping[str, slice | int]) -> dict[str, Array]:
    flat = [name for name, array in columns.items() if array.ndim == 2]
    if len(flat) != 1:
        shapes = ", ".join(f"{name!r} is {array.ndim}-D" for name, array in columns.items())
        raise SchemaError(f"slices= needs exactly one 2-D array to cut, but {shapes}")
    whole = columns.pop(flat[0])
    width, pieces = whole.shape[1], {}
    for name, cut in slices.items():
        # NumPy would clip a slice that is too long, and give a feature of another shape.
        if isinstance(cut, slice):
            ends = (cut.start or 0, cut.stop or 0)
            fits = max(map(abs, ends)) <= width and cut.step != 0 and bool(range(width)[cut])
        else:
            fits = -width <= cut < width
        if not fits:
            raise SchemaError(f"the slice for {name!r} is empty, or outside the {width} columns")
        if name in columns:
            raise SchemaError(f"the slice {name!r} has the name of another array; rename it")
        pieces[name] = whole[:, cut]
    return pieces | columns


class NumpyInput(Input):
    """Read each array as a feature, a record to a row. A structured array is a table."""

    def __init__(self, files: Sequence[StoredFile], columns: list[str] | None, slices: Any) -> None:
        super().__init__(files)
        slices = None if slices is None else _checked(slices)
        self._slices, self._groups = slices, _row_groups(files, columns or (), bool(slices))
        self._wanted = columns and not slices and {p for name in columns for p in lineage(name)}
        self._counts = []
        first = None
        for group in self._groups:
            with self._opened(group) as arrays:
                lengths = {array.name: array.shape[0] for array in arrays.values()}
                if not lengths:
                    raise SchemaError(f"{group[None].name} holds no arrays")
                if len(set(lengths.values())) != 1:
                    raise SchemaError(
                        f"the arrays must have one number of rows, but have {lengths}; choose "
                        "among them with columns="
                    )
                self._counts.append(max(lengths.values()))
                shapes = {n: c.shape[1:] for n, c in self._table(arrays, 0, 0).columns.items()}
                first = first or shapes
                if shapes != first:
                    raise SchemaError(
                        f"the rows of {next(iter(lengths))} have the shapes {shapes}, but those "
                        f"before them have {first}; convert the files apart"
                    )
        self.names = list(first or ())
        self.length, self.settings = sum(self._counts), repr(slices)

    @contextlib.contextmanager
    def _opened(self, group: dict[str | None, StoredFile]) -> Iterator[dict[str, _StoredArray]]:
        arrays = {}
        with contextlib.ExitStack() as stack:
            try:
                for name, file in group.items():
                    opened = stack.enter_context(file.open(read_ahead=name is not None))
                    if name is not None:
                        size, path = file.stat.size, file.local_path
                        arrays[name] = _StoredArray(opened, size, file.name, path)
                        continue
                    archive = stack.enter_context(zipfile.ZipFile(opened))
                    members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
                    chosen = [key for key in members if self._wanted and key in self._wanted]
                    for key in chosen or members:
                        member = stack.enter_context(archive.open(members[key]))
                        place = f"{key!r} in {file.name}"
                        arrays[key] = _StoredArray(member, members[key].file_size, place, None)
                yield arrays
            except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
                raise SchemaError(f"{file.name} is truncated or damaged ({error})") from None

    def _table(self, arrays: Mapping[str, _StoredArray], start: int, stop: int) -> Table:
        columns = {name: array.rows(start, stop) for name, array in arrays.items()}
        only = next(iter(columns.values()))
        if len(columns) == 1 and only.dtype.names and only.ndim == 1:
            columns = {name: only[name] for name in only.dtype.names}
        return Table(_cut(columns, self._slices) if self._slices else columns)

    def parts(self, start: int) -> Generator[Any, None, None]:
        """Yield tables of a few megabytes, without reading the rows before `start`."""
        for group, count in zip(self._groups, self._counts):
            done = min(max(start, 0), count)
            start -= count
            if done:
                yield Passed(done)
            with self._opened(group) as arrays:
                nbytes = batch_bytes(len(arrays), _BLOCK_BYTES, narrow=512)
                step = max(1, nbytes // max(1, sum(a.row_bytes for a in arrays.values())))
                for row in range(done, count or 1, step):
                    yield self._table(arrays, row, min(row + step, count))
