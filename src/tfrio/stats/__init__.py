"""What a dataset holds: one pass, its result, and the comparison of two results."""
