"""Compares a *target*, which is being checked, with a *reference*, which it should match.

    tensors/    two files or mappings, tensor by tensor; the other two measure with it
    runs/       two recorded runs, step by step
    models/     two models, by running them, layer by layer
    result.py   `Comparison`, which all three return
    left_out.py words the entries that were not read, and the changes that a pass could miss
    report/     a comparison in the terminal, and as an HTML or Markdown report

Each of the first three starts in its ``engine.py``. Names are paired in
``_frameworks/name_matching.py``.
"""
