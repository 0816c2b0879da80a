"""Choose among the records of a tool's input."""
