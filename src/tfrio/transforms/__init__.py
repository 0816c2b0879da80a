"""Transforms of one column: vocabularies and hashing with the ids of Keras, and images."""

from tfrio.transforms.keras import from_keras, is_keras_layer
from tfrio.transforms.lookup import IntegerLookup, StringLookup
from tfrio.transforms.text import TextVectorization

__all__ = ["IntegerLookup", "StringLookup", "TextVectorization", "from_keras", "is_keras_layer"]
