"""Reads the records that start in a range of a plain file's bytes, with no index if it can.

The first of them is found by searching for a length with a correct checksum. A record that holds
TFRecord data of its own could fool that search, so such records are watched for, and an index
takes over.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tfrio._core import framing
from tfrio._core.ranges import read_ranges
from tfrio.errors import CorruptRecordError, TfrioError
from tfrio.parallel import Workers
from tfrio.reading.files import DataFile
from tfrio.reading.orders import order_v1
from tfrio.reading.orders.runs import Run
from tfrio.reading.payloads import FOOTER_BYTES, HEADER_BYTES
from tfrio.schema.ragged import Array
from tfrio.storage.tfrecord import cell_table, inflate
from tfrio.storage.tfrecord.ranges import SEARCH
from tfrio.storage.tfrecord.scan import BLOCK_BYTES, Block, Scanner

# A search that starts in a shorter record runs into that record's end, and so finds out by itself.
_LONG_RECORD_BYTES = 256 << 10
# The files, and the bytes in all, that are looked at for records that hold TFRecord data.
_LOCAL_SAMPLE, _REMOTE_SAMPLE = (16, 32 << 20), (2, 256 << 10)


def _contents(block: Block, row: int) -> Iterator[Array]:
    """A record's payload, in the pieces in which it was read."""
    at, end = block.starts[row] + HEADER_BYTES, block.ends[row] - FOOTER_BYTES
    for address, value in (block.large or {}).items():
        if at <= (hole := address - block.data.ctypes.data) < end:
            yield block.data[at:hole]
            yield np.frombuffer(value, np.uint8)
            at = hole + len(value)
    yield block.data[at:end]


def _nested_record(block: Block) -> int | None:
    """The first long record that holds TFRecord data."""
    if len(block.data) <= _LONG_RECORD_BYTES:
        return None
    for row in (block.ends - block.starts > _LONG_RECORD_BYTES).nonzero()[0].tolist():
        for rest in _contents(block, row):
            while (header := framing.find_header(rest)) >= 0:
                if len(framing.scan(rest[header:], 0)[0]) > 1:
                    return int(row)
                rest = rest[header + 1 :]
    return None


def _starts_with_nested(file: DataFile, size: int) -> bool:
    if file.is_compressed:
        return False
    blocks = file.file.blocks(min(size + 1, BLOCK_BYTES), read_ahead=False)
    # Damage is reported when reading gets there.
    with contextlib.suppress(CorruptRecordError), contextlib.closing(blocks):
        for block in blocks:
            if _nested_record(block) is not None:
                return True
            if block.offset + len(block.data) >= size:
                break
    return False


def prepare(files: Sequence[DataFile], workers: Workers) -> None:
    """Decide, alike in every process, whether these files may be entered by searching."""
    if all(file.searches.are_unsafe is not None for file in files):
        return
    count, budget = _REMOTE_SAMPLE if files[0].file.is_remote else _LOCAL_SAMPLE
    sample = files[:: -(-len(files) // count)]
    total = sum(file.size for file in sample)
    found = list(workers.map(lambda f: _starts_with_nested(f, budget * f.size // total), sample))
    for file in files:
        file.searches.are_unsafe = any(found)


def read(
    file: DataFile, low: int, high: int, extra: int, large_keys: tuple[bytes, ...] = ()
) -> list[Block]:
    """The records that start in [low, high), and `extra` more after them."""
    searches = file.searches
    (number, start), (last, end) = _known(file, low), _known(file, high)
    if min(number, last) >= 0:
        return _read_listed(file, start, high, end, last - number, extra)
    bounds = file.index() if searches.are_unsafe else file.saved_index()
    if bounds is None:
        try:
            if start >= high:
                return []
            start = 0 if not low else SEARCH if start < 0 else start
            blocks = _read(file, max(low, start), high, start, extra, large_keys)
        except CorruptRecordError:
            # Either damage, or a header inside a payload. Only a walk from the start can tell.
            bounds = _index_late(file)
        else:
            if any(_nested_record(block) is not None for block in blocks):
                _index_late(file)
            if blocks and len(blocks[0].starts):
                searches.found.add(blocks[0].offset + int(blocks[0].starts[0]))
                _remember(file, low, blocks)
            return blocks
    with file.lock:
        while searches.found:  # the index may have come since, as from `ds[0]`
            start = searches.found.pop()
            row = first_from(bounds, start + 1) - 1
            if bounds[row, 0] != start:
                searches.found.clear()
                raise _nested_error(f"record {row} of {file.name}")
    first = first_from(bounds, low)
    if first == len(bounds) or bounds[first, 0] >= high:
        return []
    start = int(bounds[first, 0])
    return _read(file, start, high, start, extra, large_keys)


def read_together(
    cells: Sequence[tuple[DataFile, int, int]], large_keys: tuple[bytes, ...]
) -> list[list[Run] | None]:
    """The steps of several cells, read in one call. None for each that needs `read`.

    A shuffle reads thousands of small cells, and one at a time they cost more Python than reading.
    """
    results: list[list[Run] | None] = [None] * len(cells)
    usable: list[int] = []
    sources, wanted = [], []
    for number, (file, low, high) in enumerate(cells):
        if file.native is not None and (start := _start_in(file, low, high)):
            wanted.append((len(usable), max(low, start), high, start))
            usable.append(number)
            sources.append(file.native)
    if not usable:
        return results
    data, starts, ends, spans, found, large = read_ranges(
        sources, np.array(wanted), False, large_keys, 2 * order_v1.OVERHANG_BYTES
    )
    if _nested_record(Block(data, starts, ends, "", 0, None, large)) is not None:
        return results
    for number, (first, count, shift, _), (*_, start) in zip(usable, found.tolist(), wanted):
        file, _, high = cells[number]
        if count < 0:
            continue
        runs = results[number] = []
        if count and start == SEARCH:
            file.searches.found.add(shift + starts.item(first))
        for a, b in _steps(ends, first, count, high - shift):
            block = Block(data, starts[a:b], ends[a:b], file.name, shift, None, large)
            nbytes = ends.item(b - 1) - starts.item(a)
            runs.append(Run(spans[a:b], (block,), nbytes / (b - a), nbytes + 16 * (b - a)))
    return results


def _start_in(file: DataFile, low: int, high: int) -> int:
    """Where a cell's first record starts, or SEARCH; 0 if there is more to do than to read it."""
    if not low or file.searches.are_unsafe is not False or not file.file.has_expected_size:
        return 0
    if (bounds := file.saved_index()) is None:
        return SEARCH
    first = first_from(bounds, low)
    is_plain = first < len(bounds) and bounds[first, 0] < high and not file.searches.found
    return int(bounds[first, 0]) if is_plain else 0


def _steps(ends: Array, first: int, count: int, high: int) -> list[tuple[int, int]]:
    """The rows of each step of a cell: a record that goes far past its end is one by itself."""
    stop = first + count
    if count > 1 and ends.item(stop - 1) > high + order_v1.OVERHANG_BYTES:
        return [(first, stop - 1), (stop - 1, stop)]
    return [(first, stop)] if count else []


def _known(file: DataFile, offset: int) -> tuple[int, int]:
    """The number and start of the first record from this offset on. Each is -1 if not known."""
    cell, rest = divmod(offset, cell_table.CELL_BYTES)
    if (rest and offset < file.size) or (table := file.cells) is None:
        return -1, -1
    number, start = table[cell + bool(rest)].tolist()
    return number, start


def _remember(file: DataFile, low: int, blocks: Sequence[Block]) -> None:
    """Note where records start, so that no other cell of a remote file downloads part of these."""
    if (table := file.cells) is not None and table[0, 0] < 0:
        starts = np.concatenate([block.starts + block.offset for block in blocks])
        end = max(block.offset + int(block.ends[-1]) for block in blocks if len(block.ends))
        starts, size = np.append(starts, end), cell_table.CELL_BYTES
        numbers = np.arange(-(-low // size), end // size + 1)
        table[numbers, 1] = starts[starts.searchsorted(numbers * size)]


def _read_listed(
    file: DataFile, start: int, high: int, end: int, count: int, extra: int
) -> list[Block]:
    """A cell that its table describes: `count` records, from `start` to `end`."""
    if not count:
        return []
    try:
        blocks = _scan(file, start, high, extra, False, end)
    except CorruptRecordError:
        for _ in file.blocks():  # which names the damage, or the mismatch with the manifest
            pass
        raise
    ends = np.concatenate([block.ends + block.offset for block in blocks])
    if ends.searchsorted(end, "right") != count or ends[count - 1] != end:
        problem = "its records are not where its table in _tfrio/ says; manifest=False ignores that"
        raise CorruptRecordError(f"{file.name}: {problem}", file.name, None, start)
    return blocks


def numbers_at(file: DataFile, low: int, high: int) -> tuple[int, int, int]:
    """The first record from each of two offsets on, and the number of records in the file."""
    first, last, count = (_known(file, offset)[0] for offset in (low, high, file.size))
    if min(first, last) >= 0:
        return first, last, count
    bounds = file.index()
    return first_from(bounds, low), first_from(bounds, high), len(bounds)


def first_from(bounds: Array, offset: int) -> int:
    """The number of the first record that starts at this offset or later."""
    # Starts and ends alternate and never fall. Searching one column alone would copy it.
    return int(bounds.reshape(-1).searchsorted(offset) + 1) // 2


def _read(
    file: DataFile, low: int, high: int, start: int, extra: int, large_keys: tuple[bytes, ...]
) -> list[Block]:
    if file.native is None or extra or not low or not file.file.has_expected_size:
        return _scan(file, low, high, extra, start == SEARCH)
    wanted, margin = np.array([[0, low, high, start]]), 2 * order_v1.OVERHANG_BYTES
    data, starts, ends, _, found, large = read_ranges(
        [file.native], wanted, False, large_keys, margin
    )
    _, count, shift, _ = found[0].tolist()
    if count < 0:  # damage, or records so small that they change the steps
        return _scan(file, low, high, extra, start == SEARCH)
    block = Block(data, starts, ends, file.name, shift, None, large)
    return [block.slice(*rows) for rows in _steps(ends, 0, count, high - shift)]


def _scan(
    file: DataFile, low: int, high: int, extra: int, search: bool, end: int = 0
) -> list[Block]:
    """From any store. This defines a cell's steps, and names any damage."""
    with file.file.open() as source:
        if not low or not file.file.has_expected_size:
            file.file.check(source)
        if end > high:  # where the records are known to end: one request then serves every step
            inflate.read_at(source, low, min(end + order_v1.OVERHANG_BYTES, file.size) - low)
        stream = inflate.PlainStream(source, file.size, low)
        data = stream.read(inflate.NOTHING, high - low + order_v1.OVERHANG_BYTES)
        skipped = framing.find_header(data[: high - low + 11]) if search else 0
        if skipped < 0:
            return []  # inside a record, which the range that it starts in will check
        scanner = Scanner(file.file, stream, low + skipped)
        scanner.rest, scanner.block_bytes = data[skipped:], 0
        blocks = []

        def enough() -> bool:
            return scanner.offset >= high and extra <= 0

        for block in scanner.until(enough):
            scanner.block_bytes = order_v1.OVERHANG_BYTES
            inside = int(np.searchsorted(block.starts, high - block.offset))
            count = min(len(block.starts), inside + max(extra, 0))
            extra -= count - inside
            blocks.append(block.slice(0, count))
        return blocks


def _index_late(file: DataFile) -> Array:
    """Build the index. Raises if any consumer may already have taken inner records for ours."""
    searches = file.searches

    def watched(blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            if searches.nested_record is None and (row := _nested_record(block)) is not None:
                searches.nested_record = block.place(row)
            yield block

    with file.lock:
        if file.saved_index() is None:
            blocks = watched(file.blocks())
            file.index(blocks)
            for _ in blocks:  # left unread if another process built the index
                pass
        if searches.nested_record is not None:
            searches.found.clear()
            raise _nested_error(searches.nested_record)
        return file.index()


def _nested_error(place: str) -> TfrioError:
    return TfrioError(
        f"{place} holds TFRecord data of its own, so the file cannot be shuffled or shared "
        "among ranks without an index, and the batches so far may hold the inner records. An "
        "index has now been built and saved: start again"
    )
