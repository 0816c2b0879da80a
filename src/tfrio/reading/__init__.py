"""Datasets, loaders and their framework adapters."""
