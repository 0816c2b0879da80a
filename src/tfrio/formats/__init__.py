"""Files of other formats, as tables of columns."""
