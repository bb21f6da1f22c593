"""The execution strategies, which decide the device of every variable and operation.

``pipeline`` spreads the layers over the devices in stages, and sends micro-batches through them.
``weight_streaming`` keeps the weights and the optimizer on the host, and lends each layer's weights
to the compute device while that layer runs.

Neither looks at how a model is written. Its step is traced as usual, and each operation of the
graph is then placed by what it depends on.

- ``building``: builds the model, its trainer or its inference under a strategy.
- ``devices``: which devices a strategy gets.
- ``placement``: what both share, which is the placing of a traced graph and of its gradients.
- ``pipeline``, ``streaming``: the two strategies.
- ``micro_batches``: cuts a batch, and joins the outputs for the loss.
- ``trainer``: the training step.
- ``graph_edits``: the private names of TensorFlow that change a traced graph.
"""
