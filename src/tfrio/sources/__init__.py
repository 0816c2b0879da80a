"""Arrays, tables, records and files, turned into batches of columns."""
