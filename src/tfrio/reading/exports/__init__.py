"""A view as other libraries' tables."""
