"""Bytes at a path: the local disk, buckets and every other fsspec file system."""
