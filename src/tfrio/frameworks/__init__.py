"""Adapters for TensorFlow, PyTorch and other libraries that consume records."""
