from collections.abc import Callable

from tfrio._core import Array
from tfrio._core.disk import Source

def index(records: Array, keys: Array, units: Array) -> tuple[Array, Array]:
    """Make a directory for each large record.

    Args:
        keys: Spans of the keys to index.
        units: For each key, the values in one item; or minus its bytes, if the items lie end to
            end in one bytes value; or 0 to keep the feature in one piece.

    Returns:
        The cell at which each record's directory starts, or -1; and the cells, two words each.
    """

def join_runs(
    records: Array, positions: Array, lengths: Array, clusters: Array
) -> tuple[Array, Array]:
    """List the items that some steps need, as sorted runs that do not touch.

    Args:
        lengths: Of each step's lists. Offsets past their ends stand for the nearest item.
        clusters: Rows of the least and the greatest offset of items that are wanted together.

    Returns:
        Rows of (spare, record, first item, item after the last), and the row for each step and
        cluster.
    """

def read_excerpts(
    source_of: Callable[[int], tuple[Source, Array]],
    keys: Array,
    numbers: Array,
    wanted: Array,
) -> tuple[Array, Array, Array] | None:
    """Read an excerpt for each run of items. Return None if anything is damaged or has changed.

    Args:
        source_of: Gives a file with its step index.
        keys: Spans of the keys to read, and `numbers` their places among those indexed.
        wanted: Rows of (file, record, first item, item after the last).

    Returns:
        A buffer; the edges of the excerpts in it, each of which ends four bytes before the next;
        and for each excerpt and key, the number of the first item that it holds.
    """

def read_values(
    source_of: Callable[[int], tuple[Source, Array]], number: int, wanted: Array
) -> tuple[Array, Array] | None:
    """Read the items of one list of bytes straight into objects. Return their spans, and them.

    Return None unless each item is a piece by itself, or if anything is damaged or has changed.
    """
