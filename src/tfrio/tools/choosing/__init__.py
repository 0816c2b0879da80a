"""The options that choose among the records of a tool's input."""
