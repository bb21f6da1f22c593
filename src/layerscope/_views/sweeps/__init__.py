"""The list of a folder's runs, for `list_runs`, ``layerscope list`` and the dashboard.

- `summary`: `RunSummary`, which is one run's row.
- `table`: the rows as records, a DataFrame or an Arrow table, and their order.
- `terminal`: what ``layerscope list`` prints.

To add a column, read it in `summary`, and name it in ``table.FIXED``. The dashboard's columns are
in web/views/runs.js.
"""
