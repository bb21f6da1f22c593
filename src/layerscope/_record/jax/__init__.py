"""Records JAX programs: optax optimizers, Flax modules, and the tensors given to ``tap``.

A JAX step is a pure function that is traced once and then runs compiled, so recording has two
halves. During tracing, the wrapped optimizer and the hooks on Flax's classes put layerscope's
primitives into the program. Each time it runs, those call the host in program order, where the
tensors become rows. The optimizer's ``update`` marks the end of a step.

    tracing:  optax_optimizer.py, flax_modules.py -> layers.py -> channel.py -> primitives.py
    running:  host callback -> channel.py -> receiver.py -> rows

adapter.py             checks the arguments of ``watch``, and starts the watcher
watcher.py             installs and removes the wrappers, and answers the session
optax_optimizer.py     wraps ``update``, to send weights, gradients and updates and end the step
optax_outcome.py       tells whether a call of ``update`` ended a step, or skipped it
optax_states.py        reads learning rates, accumulated gradients and frozen weights
optax_closures.py      finds Adam and clipping among an optimizer's closures
optax_signals.py       sends Adam's RMS and the norm before clipping from inside ``update``
optimizer_settings.py  describes an optimizer for the run's hyperparameters
loss_scale.py          follows Flax's ``DynamicScale``
attention.py           finds attention as it is traced, and sends its signals
flax_modules.py        hooks the calls of Linen and NNX modules, and finds each one's path
layers.py              marks the inputs and outputs of layers, and implements ``tap``
dataflow.py            notes which operation made each output, and where it goes
wiring.py              gathers the loss, data and loop records as `jax.grad` is traced
operations.py          turns the equations before a loss into the loss record's operations
registry.py            the layers and weights that are known so far
receiver.py            takes the tensors on the host, and opens the step
channel.py             carries tensors from the program to the host
mailbox.py             keeps the messages of unrecorded steps on an accelerator
carried_state.py       carries the mailbox through a program, and from call to call
primitives.py          layerscope's own JAX primitives
exporting.py           keeps all this out of ``jax.export`` and ``jax2tf``
internals.py           the other uses of JAX's private API
features.py            the private names that each feature needs
"""
