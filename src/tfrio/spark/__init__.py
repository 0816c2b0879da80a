"""The Spark data source. It both writes and reads, so it stands above those two layers."""

FORMAT = "tfrio"
