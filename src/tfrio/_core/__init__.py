"""Per-byte and per-record loops: buffers in, buffers out, no I/O."""
