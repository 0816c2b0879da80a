"""The loops over bytes and records, in Cython and C."""
