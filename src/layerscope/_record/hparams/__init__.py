"""A run's hyperparameters.

values.py  turns nested settings into flat names and plain values
"""
