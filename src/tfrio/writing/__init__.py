"""Write records: read a source, encode its chunks, fill shards, and commit them."""
