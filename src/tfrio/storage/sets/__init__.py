"""Many files as one dataset: names, manifests, staging and the commit."""
