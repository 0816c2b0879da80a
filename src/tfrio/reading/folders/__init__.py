"""What a folder says about its records: TFDS metadata, Hive names and sidecars."""
