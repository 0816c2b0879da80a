"""`mode="append"`: shards are added to a set by one conditional write of its manifest."""
