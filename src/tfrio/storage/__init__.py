"""Paths, compression, framing, manifests and the staged commit: bytes, with no schema logic."""
