"""Writing on a cluster: prepare, write each partition, commit."""
