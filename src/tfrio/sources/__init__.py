"""Module names that pickles from version 0.1 refer to."""
