"""Shows a run in a terminal, a notebook, a figure or an exported file.

The views get their figures from `_query`, and draw with `_render`. The web views are in
`_dashboard`.

- `overview`, `overview_terminal`: gather and lay out ``layerscope show``.
- `sparkline`: a curve as a line of characters. `status`: how a run ended, in words.
- `findings`, `verdicts`, `precision`: what ``layerscope diagnose`` prints.
- `notebook`: the card for a `Run`.
- `sweeps/`: the list of a folder's runs.
- `plots/`: the Matplotlib figures behind ``run.plot``.
- `exports/`: CSV, JSON Lines, Parquet and TensorBoard files.
"""
