"""Read CSV, TSV and JSON Lines files as Arrow record batches."""
