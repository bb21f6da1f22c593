"""Some of the models, on three devices."""

import tensorflow as tf
from runner_models import Dropping, Penalised

__all__ = ["Dropping", "Penalised"]

[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
