"""Find the rows for which a pyarrow expression is true."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import acero

from tfrio.errors import RowError, SchemaError
from tfrio.schema.ragged import Array


def evaluate(expression: pc.Expression, batch: pa.RecordBatch) -> pa.ChunkedArray:
    """Compute an expression for each row, in this thread."""
    source = acero.TableSourceNodeOptions(pa.Table.from_batches([batch]))
    steps = ("table_source", source), ("project", acero.ProjectNodeOptions([expression]))
    plan = acero.Declaration.from_sequence([acero.Declaration(*step) for step in steps])
    return plan.to_table(use_threads=False).column(0)


def needed_names(expression: pc.Expression, empty: pa.RecordBatch) -> tuple[str, ...] | None:
    """Check a filter against a batch with no rows. Return the columns it needs, or None for all."""

    def works(names: list[str]) -> bool:
        try:
            evaluate(expression, empty.select(names))
        except pa.ArrowInvalid:
            return False
        return True

    try:
        kind = evaluate(expression, empty).type
    except pa.ArrowException as error:
        features = ", ".join(map(repr, empty.schema.names[:30]))
        problem = str(error).partition("\n")[0].partition(" in ")[0]
        raise SchemaError(
            f"the filter {expression} does not fit the data: {problem}; it has {features}"
        ) from None
    if not pa.types.is_boolean(kind):
        raise TypeError(f"a filter must be true or false, but {expression} is {kind}")
    # pyarrow cannot list the fields in an expression, but shows which it cannot do without.
    text = str(expression)
    names = [name for name in empty.schema.names if name in text]
    if "FieldPath(" in text or not works(names):
        return None
    return tuple(name for name in names if not works([n for n in names if n != name]))


def possible_rows(
    expression: pc.Expression, facts: Sequence[Mapping[str, pa.Scalar]], schema: pa.Schema
) -> list[int]:
    """Return the rows in which a filter may be true, given only some of each one's values."""
    import pyarrow.dataset
    import pyarrow.fs

    def guarantee(known: Mapping[str, pa.Scalar]) -> pc.Expression:
        tests = (
            pc.field(n) == v if v.is_valid else pc.field(n).is_null() for n, v in known.items()
        )
        return functools.reduce(operator.and_, tests, pc.scalar(True))

    # Arrow simplifies the filter for each file. Nothing is read: the paths are only row numbers.
    stand_in = pyarrow.dataset.FileSystemDataset.from_paths(
        list(map(str, range(len(facts)))),
        schema,
        pyarrow.dataset.IpcFileFormat(),
        pyarrow.fs.LocalFileSystem(),
        list(map(guarantee, facts)),
    )
    return [int(fragment.path) for fragment in stand_in.get_fragments(expression)]


def matches(expression: pc.Expression, batch: pa.RecordBatch) -> Array:
    """Evaluate a filter, and count a null as false."""
    try:
        result = evaluate(expression, batch).combine_chunks()
    except pa.ArrowInvalid as error:
        raise RowError(
            f"Arrow cannot compute the filter {expression} from here on: {error}. To "
            "compare an integer with a float, cast both, as in pc.field(name).cast('float64')"
        ) from None
    bits = [np.frombuffer(each, np.uint8) for each in result.buffers() if each is not None]
    # From the buffers of validity and values, since `to_numpy` would import pandas.
    end = result.offset + batch.num_rows
    both = [np.unpackbits(each, count=end, bitorder="little")[result.offset :] for each in bits]
    return np.asarray(np.logical_and.reduce(both))
