"""Show records and statistics as text or HTML."""
