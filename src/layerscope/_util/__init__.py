"""Small helpers that know nothing of runs or frameworks.

- `config`: reads YAML as people type it, and explains bad option values.
- `atomic_write`, `output_files`: write a file whole or not at all.
- `retry`: the retry loop for object stores.
- `arrow`: converts between Arrow and NumPy without pandas.
- `text`, `strict_json`: text that is safe to print, and JSON that keeps NaN.
- `patterns`: globs for layer and tensor names.
- `loss_names`: which logged scalar is the loss, and which the validation loss.
- `locations`: tells files, runs and URLs apart.
- `optional`: imports an optional package, or names the extra that installs it.
"""
