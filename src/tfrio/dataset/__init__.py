"""The public faces of reading: `read`, `Dataset` and `mix`."""
