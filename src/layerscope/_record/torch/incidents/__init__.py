"""Catches the PyTorch steps that spike or first make a harmful NaN, saves them and replays them.

An "incident" is such a saved step: its inputs, targets, random state, output gradients and weights.
Nobody knows beforehand which step it will be, so each is held in memory until it proves ordinary.

    training:   watcher -> nan_guard.py -> capture.py -> writing.py -> _store.incidents
                watcher -> spike_guard.py -> nan_guard.py, skipping.py
    afterwards: run.incidents -> results.py -> replay.py -> nan_tracer.py, blame.py

nan_guard.py      checks each step for NaN, and saves the incident or raises `NonFiniteError`
recent_steps.py   holds finished steps until their results have come from a device
spike_guard.py    judges each update before it is made, and may skip it
skipping.py       holds an optimizer still, puts buffers back, and has the ranks agree
backward.py       reports each backward pass to both guards
capture.py        holds the current step's calls, within a bound on memory
loss_terms.py     reads a loss's functions and targets from its autograd graph
loader_indices.py finds which of a data set's items a batch holds
writing.py        chooses what fits, and writes the incident
samples.py        makes its table of samples
results.py        what `Incident` returns: the saved inputs and samples, and a replay's verdict
replay.py         runs the saved step again
blame.py          tests whether some samples or the model's state are at fault
verdict.py        the result of that test
nan_tracer.py     follows each NaN or infinity back to the operation that made it
finiteness.py     finds the tensors that hold a NaN or infinity
values.py         copies of tensors and arrays, and weak references to large ones
arguments.py      encodes a call's nested arguments as JSON, and decodes them
"""
