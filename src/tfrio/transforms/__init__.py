"""Vocabularies that give the same ids as the Keras layers of the same names."""
