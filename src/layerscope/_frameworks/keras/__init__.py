"""Keras helpers that several features share. The code that records Keras is in `_record.keras`.

internals.py        every use of Keras's private API
keras_2.py          what differs in Keras 2 (``tf_keras``), with its private API
structure.py        gives each layer and variable of a model its name in a run
module_proxies.py   makes a ``tf.Module`` look like a Keras layer, so that it is named alike

This package may import `_frameworks.tensorflow`, but not the other way round.
"""
