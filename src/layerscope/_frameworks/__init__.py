"""What recording, comparing and profiling all need to know about a framework.

Nothing here knows of those features, each of which keeps its own framework code.

- `torch/`, `keras/`, `tensorflow/`, `jax/`: each framework's private API, layer names and nested
values.
- `identify`: tells which framework a model belongs to, without importing any.
- `private_names`: looks up private names, so that losing one turns off only one feature.
- `omegaconf`: reads Hydra's configs without running their resolvers.
- `patches`: monkey patches that can be undone.
- `layer_filter`: applies the options ``include``, ``exclude`` and ``include_types``.
- `name_matching`: pairs the layer names of two models.
"""
