"""Export records as a Hugging Face dataset."""

from tfrio.reading.exports.dataframes import huggingface_dataset

__all__ = ["huggingface_dataset"]
