"""From a chunk of input to a piece of records: the part of a write that runs in parallel."""
