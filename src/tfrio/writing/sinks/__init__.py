"""Write encoded records into shards, if need be through a shuffle or into partitions."""
