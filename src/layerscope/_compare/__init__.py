"""Compares tensors, models and runs."""
