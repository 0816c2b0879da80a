"""The loader: order, decode, stages, batch."""
