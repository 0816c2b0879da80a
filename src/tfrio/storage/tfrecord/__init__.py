"""One TFRecord file: framing, compression and the index of its records."""
