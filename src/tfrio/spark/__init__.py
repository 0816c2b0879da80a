"""Provide the Spark data source. It both writes and reads, so it stands above those layers."""

FORMAT = "tfrio"
