"""Runs a PyTorch model in order to measure it, and leaves it as it was.

One file for each public function:

    profiler.py          ``profile``
    model_summary.py     ``summarize``, from a step on fake tensors
    batch_size.py        ``find_batch_size``
    learning_rate.py     ``find_learning_rate``
    advice.py            ``advise``
    checkup.py           ``checkup``

What they share:

    batch_adapter.py     takes a batch of any usual form through a model to a loss
    trial_trainer.py     trains for a few steps, and then undoes them
    device_asserts.py    raises on the host where a GPU's kernel would fail an assertion
    op_counter.py        counts FLOPs and memory, operator by operator
    layer_timer.py       times each layer's forward and backward pass
    gradient_health.py   statistics of one set of gradients
    internals.py         the private parts of PyTorch that are used here
"""
