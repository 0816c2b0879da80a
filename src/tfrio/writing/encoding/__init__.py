"""Turn a chunk of input into a piece of records: the part of a write that runs in parallel."""
