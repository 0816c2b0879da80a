"""Features, the column layout, and the conversions between types and wire values."""
