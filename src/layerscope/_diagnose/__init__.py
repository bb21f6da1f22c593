"""Finds what went wrong in a recorded run.

`engine.diagnose_run` reads the run once into a `RunHistory`, hands that to each rule, and ranks the
findings so that the root cause comes first.

- `rules/`: the checks, a file for each subject. Its docstring says how to add one.
- `engine`: the list of rules, and the loop that runs them.
- `finding`: `Finding`, the result of a rule.
- `ranking`: which kinds of finding explain which others.
- `kinds`: the list of kinds, and a user's choice of them. `gate`: whether a run passes.
- `phrases`: the parts of advice that differ between frameworks.
- `history`, `grid`, `structure`: what rules read, namely curves, statistics and the model's layers.
- `wiring`, `graph`: the records of the loss, the data and the loop, and a traced step's operations.
- `faults`: what the rules over those share. `singularities`: which operation made a NaN.
- `light_steps`: what a budget keeps of its light steps. `nan_origins`: where a NaN began in one.
- `onsets`, `trends`, `loss_progress`, `learning_rates`, `weight_setup`, `withheld`, `replicas`:
  calculations that rules share.
- `coverage`: which kinds of evidence a run holds, in words, for preflight.
- `precision`: the separate report on what float16 and float8 would lose.
"""
