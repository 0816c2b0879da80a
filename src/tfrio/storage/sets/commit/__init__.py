"""Publish staged shards: as a whole set, or appended to one."""
