from tfrio._core import Array
from tfrio._core.disk import Source

class Consumer: ...

def read_range(
    source: Source, low: int, high: int, searches: bool
) -> tuple[Array, Array, Array, int, int] | None:
    """Read the records that start in `[low, high)`. Return None if any is damaged.

    The first starts at `low`, or, if it `searches`, at the first good header, which is a guess.

    Returns:
        A buffer, each record's payload, the records' offsets in the buffer and the one after
        them, the buffer's offset in the file, and the checksum of the payloads' checksums.
    """

def read_records(
    files: list[tuple[Source, Array, bool]], extents: Array, consumer: Consumer | None = None
) -> tuple[Array, Array, Array] | None:
    """Read records by number. Return None if any is damaged, or the consumer rejects one.

    Args:
        files: For each, its source, its cell table or its index, and whether that is an index.
        extents: Rows of (file, first record, record after the last).
        consumer: Takes the records while they are in the cache. No payloads are then returned.

    Returns:
        A buffer, each record's payload, and a row for each extent: the place of its first record
        among the payloads, what to add to a payload's address to get its offset in the file,
        and the checksum of its payloads' checksums.
    """

def extents_of(numbers: Array, firsts: Array) -> tuple[list[int], Array, Array]:
    """Sort record numbers into runs within files, in which each record comes once.

    Args:
        firsts: The number of each file's first record, and then their total.

    Returns:
        The places of the files that are used; rows of (one of those, first record, record after
        the last); and for each number, its record's place among those of the runs.
    """
