"""Records Keras 3 models on any backend, Keras 2 models, and plain ``tf.Module`` objects.

A Keras step is usually traced once and then run as a compiled graph, so recording has two halves.
While the step is traced, wrappers ("probes") around its layers and optimizer add operations that
send tensors and signals through the backend's channel. Each time the step runs, the channel
delivers them to `KerasStepHandler`, which counts the step and makes the rows.

    watch -> adapter.py -> watcher.py -> puts probes on layers, optimizers and fit
    traced step -> probes -> context.py -> channel -> step_handler.py -> rows

adapter.py         checks the arguments of ``watch``, and starts the watcher
watcher.py         installs and removes the probes, and answers the session
context.py         the state that the probes share, and the interface of a backend
layers.py          probes for layers: inputs, activations and their gradients, and ``tap``
optimizers.py      probes for optimizers: gradients and updates, and the rollback of a NaN
keras_2_optimizers.py  the same probe, on the methods that Keras 2's optimizers have
optimizer_signals.py   Adam's RMS and the gradient's norm before clipping
attention.py       probes for attention, which send its signals
fit.py             probes for ``fit``: steps, logs, validation, and the error that ends it
dataflow.py        notes which operation made each output, and where it goes
wiring/            the loss, data and loop records of ``fit``, and the experiments of ``probe``
step_handler.py    receives a running step's tensors and signals
backends.py        the JAX and PyTorch backends, and the choice of backend
torch_channel.py   the channel of the PyTorch backend
tf_backend.py      the TensorFlow backend
tf_modules.py      records a ``tf.Module`` through the same probes
callback_base.py   the base of the callbacks, for the ``fit`` of Keras 3 and of Keras 2
discovery.py       finds the models that are trained under ``track``

The other two channels are in `_record.tensorflow` and `_record.jax`, which never import this
package.
"""
