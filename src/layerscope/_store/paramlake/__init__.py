"""Reads the stores that ParamLake wrote, and never writes to them."""
