"""The inputs of a write, each as a sequence of chunks."""
