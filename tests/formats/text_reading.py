"""Read text files in memory, whole or in two passes, as write_groups and convert do."""

import pyarrow as pa

from tfrio.formats.small_files import SmallFiles
from tfrio.formats.text.audit import Audit
from tfrio.formats.text.column_types import ColumnTypes
from tfrio.formats.text.options import CsvOptions, Settings


def read_whole(data, name, options=None, columns=None, stated=None, known=None, defer=False):
    settings = Settings(options or CsvOptions(), columns, stated or {})
    reader = SmallFiles(settings, known or ColumnTypes())
    table = reader.read(name, data)
    if not defer:
        reader.types.check()
    return table, reader.types


def scan(read, file, name, options=None, columns=None, stated=None, known=None):
    """The types and the number of rows."""
    settings = Settings(options or CsvOptions(), columns, stated or {})
    types, count, audit = known or ColumnTypes(), 0, Audit(settings.options)
    for block in read(file, name, settings, audit):
        types, count = block.observe(types, audit), count + block.count
    return types, count


def rows_of(read, file, name, types, options=None, columns=None, stated=None):
    types.check()
    settings = Settings(options or CsvOptions(), columns, stated or {})
    blocks = read(file, name, settings, Audit(settings.options))
    table = pa.Table.from_batches([block.batch(types) for block in blocks], types.schema)
    table.validate(full=True)
    return table.to_pylist()
