"""Orders: which records or windows a loader reads, and in what sequence."""
