"""Where encoded records go: into shards, if need be through a shuffle or into partitions."""
