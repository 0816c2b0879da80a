"""`write_groups`: one record for each group of files."""
