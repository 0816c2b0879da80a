"""Write and read TFRecord files at disk speed, without TensorFlow."""

__version__ = "0.1.0"
