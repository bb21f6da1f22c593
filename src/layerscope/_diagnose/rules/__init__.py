"""The diagnosis rules. A rule is a function that takes a `RunHistory` and yields `Finding`s.

To add one:

1. Write it in the file for its subject, and name it after what it finds. Get
data with ``history.need(...)``, so that a run without it is reported as not checked.
A check of a traced step's operations takes a `Graph` too: see `graph_rule` in `faults`.
2. Add it to `RULES` in `engine`, or to `WIRING_RULES` if it reads ``history.wiring``, or to
`SIGNAL_RULES` if it reads ``history.signal``. If correct programs also do what it finds, add it to
`EXPLAINING_RULES`.
3. If it causes other findings, or follows from them, say so in `_EFFECTS` in `ranking`. Of two
findings that begin together, the kind that is listed first there leads. Otherwise, add its kind to
`kinds`.
4. Take any advice that names a framework's API from `phrases`.
5. Add a faulty case and its healthy twin to tests/diagnose, and a row to the table in
docs/diagnosis.md, docs/wiring.md or docs/signals.md. Check that benchmarks.faults,
benchmarks.real_faults and benchmarks.instability score no worse.

The subjects are `non_finite` (NaN and infinity), `gradients`, `updates`, `units` (dead and
saturated), `scales` (inputs and activations), `outputs` (the last layer and the loss), `losses`,
`skips` (updates that were left out), `rounding` (narrow formats), `loop`, `ranks`, `memory`,
`timing`, `hangs` and `outcome` (crashes, and runs that learn nothing).

Those that read the signals are `instability` (attention and logits), `routing` and `adam`.

Those that read the wiring are `axes`, `loss_operands`, `loss_terms`, `connections` (cut gradients
and stray weights), `dataflow`, `attention`, `reinforcement`, `layers` (how they are set up),
`loop_order`, `schedules`, `data` (the inputs), `targets`, `probed`, `keras_setup` and
`carried_state` (what a JAX step fails to pass on).
"""
