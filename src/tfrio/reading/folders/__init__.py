"""What a folder says about its records: TFDS metadata, and the names of Hive folders."""
