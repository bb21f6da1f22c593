"""The public functions and classes: their signatures, docstrings and checks of arguments.

The work is done in the packages below. `layerscope/__init__.py` loads each name from here on first
use.

- Recording: `watch` (with `track`) and `tap`.
- Reading: `run` (`Run` and `open_run`), `plots` (``run.plot``), `incident`, `versions`
  and `list_runs`.
- Analysis: `diagnose`, `assert_healthy`, `compare` and `compare_models`. `cluster` runs them on
  threads or on Dask.
- Tensor files: `files` (`load`, `save` and `warm_start`).
- Tuning: `profile` (with `summarize`), `advise` and `checkup`.
"""
