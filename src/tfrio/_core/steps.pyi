from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tfrio._core.disk import Source

_Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

def index(records: _Array, keys: _Array, units: _Array) -> tuple[_Array, _Array]:
    """Make a directory for each large record.

    Args:
        keys: Spans of the keys to index.
        units: For each key, the values in one item; or minus its bytes, if the items lie end to
            end in one bytes value; or 0 to keep the feature in one piece.

    Returns:
        The cell at which each record's directory starts, or -1; and the cells, two words each.
    """

def join_runs(
    records: _Array, positions: _Array, lengths: _Array, clusters: _Array
) -> tuple[_Array, _Array]:
    """List the items that some steps need, as sorted runs that do not touch.

    Args:
        lengths: Of each step's lists. Offsets past their ends stand for the nearest item.
        clusters: Rows of the least and the greatest offset of items that are wanted together.

    Returns:
        Rows of (spare, record, first item, item after the last), and the row for each step and
        cluster.
    """

def read_excerpts(
    source_of: Callable[[int], tuple[Source, _Array]],
    keys: _Array,
    numbers: _Array,
    wanted: _Array,
) -> tuple[_Array, _Array, _Array] | None:
    """Read an excerpt for each run of items. Return None if anything is damaged or has changed.

    Args:
        source_of: Gives a file with its step index.
        keys: Spans of the keys to read, and `numbers` their places among those indexed.
        wanted: Rows of (file, record, first item, item after the last).

    Returns:
        A buffer; the edges of the excerpts in it, each of which ends four bytes before the next;
        and for each excerpt and key, the number of the first item that it holds.
    """
