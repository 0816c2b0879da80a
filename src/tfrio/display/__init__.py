"""Records and statistics, shown as text or HTML."""
