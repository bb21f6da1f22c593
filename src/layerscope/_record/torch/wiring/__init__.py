"""Gathers the evidence for faults of wiring from a PyTorch training. See `_record/wiring`.

records.py        `WiringRecords`, which the watcher calls, and which drives the rest.
tracer.py         Notes each operation of a step, on a few steps, through ../function_mode.py.
batches.py        Samples a step's inputs, and its targets from the autograd graph.
loop.py           The loop record: the order of its events, and the optimizer's state.
directions.py     The cosines between an update and its gradient, and between two gradients.
probed_copy.py    The copy of the model on which the probes run.
loss_probes.py    The probes that need the loss, which they replay from the traced step.
"""
