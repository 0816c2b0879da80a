"""Conditions on records, written as text."""
