"""Stages: steps between an order and the batches, each with a part in the saved state."""
