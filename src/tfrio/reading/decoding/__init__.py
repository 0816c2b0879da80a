"""From serialized records to columns: which features to read, and in which types."""
