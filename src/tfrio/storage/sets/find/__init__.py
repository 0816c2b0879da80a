"""Find the files of a dataset: expand each path, attach manifests, and choose the data."""
