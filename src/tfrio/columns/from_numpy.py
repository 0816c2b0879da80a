"""The old home of `NULL_IN_LIST`."""

from tfrio.columns.from_python import NULL_IN_LIST as NULL_IN_LIST
