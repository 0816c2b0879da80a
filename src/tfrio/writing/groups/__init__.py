"""Write one record for each group of files."""
