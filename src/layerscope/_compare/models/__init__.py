"""`compare_models`: runs two models, and names the first layer that rounding cannot excuse.

The reference runs first, and every tensor that enters or leaves a layer is recorded. The target
then runs, and each of its tensors is compared with the reference's and *replaced* by it. That cuts
the target into pieces which all start from the same values, so each error belongs to one piece.
Gradients are treated in the same way. All of this works on NumPy arrays, for every framework.

    engine.py      the entry point: makes one row for each compared tensor
    runner.py      what a framework has to supply, with the optional extras
    backends/      those parts for PyTorch, Keras, Flax, JAX and TensorFlow
    passes.py      one forward or backward pass, which records or replaces tensors
    pairing.py     pairs layers and weights, and lists what the pairs hold differently
    alignment.py   pairs the tensors of the two passes, and steers the target with them
    layouts.py     finds how axes were reordered, as from channels first to last
    noise.py       rounds and disturbs values, to measure how far rounding moves a result
    judge.py       the pass rule
    padding.py     finds the padded positions of each tensor
    formats.py     describes quantised weights and tensors
    quantisation.py  the pass rule for quantised layers
    overview.py    ranks the layers, and measures the error from end to end
    blame.py       names the layer behind a failure, and says what is odd about it
"""
