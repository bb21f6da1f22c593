"""The list of a folder's runs, for `list_runs`, ``layerscope list`` and the dashboard.

- `summary`: `RunSummary`, which is one run's row.
- `table`: the rows as records and as a DataFrame, with a column for each hyperparameter.
"""
