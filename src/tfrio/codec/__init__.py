"""Columns to Example bytes, and back."""
