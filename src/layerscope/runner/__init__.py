"""Reproducible TensorFlow experiments from a params file, recorded from the start.

Subclass `Model`, and pass it to `train` with the params. ``layerscope train`` does the same from a
shell.

`train` checks the settings, imports the user's code, and only then loads the part that needs
TensorFlow. There an `Experiment` builds the model and runs the mode, writing into ``model_dir``.

Without TensorFlow:

- ``_entry``: `train`.
- ``_model``: `Model`.
- ``_settings``: the params file, its overrides, and ``TF_CONFIG``.
- ``_params_writer``: writes params so that they read back the same.
- ``_user_code``: imports the model class, and calls its input functions.
- ``_model_dir``, ``_checkpoints``, ``_predictions``: the files in ``model_dir``, and `Result`.

With TensorFlow:

- ``_experiment``: the loop of each mode, with resuming and warm starts.
- ``_built_model``: the user's model, with a name for each variable.
- ``_trainer``, ``_inference``: a training step; evaluation and prediction.
- ``_penalties``, ``_summaries``: the layers' regularisers; the scalars of ``tf.summary``.
- ``_replicas``: several devices and workers.
- ``_randomness``: random state that a checkpoint can hold.
- ``_internals``: the private names of TensorFlow and Keras that the runner uses.
"""

from layerscope.runner._entry import train
from layerscope.runner._model import Model
from layerscope.runner._model_dir import Result

__all__ = ["Model", "Result", "train"]
