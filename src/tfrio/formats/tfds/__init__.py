"""The metadata of TensorFlow Datasets (TFDS) folders, read and written without importing TFDS."""
