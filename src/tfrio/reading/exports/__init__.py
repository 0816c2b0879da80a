"""Export a view in the forms that other libraries and tools take."""
