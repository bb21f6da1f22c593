"""Finds what went wrong in a run, from its statistics alone."""
