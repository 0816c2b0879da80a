"""Publishing staged shards: as a new set, or appended to one."""
