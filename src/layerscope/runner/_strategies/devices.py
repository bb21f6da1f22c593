"""Chooses the devices of an execution strategy."""

from collections.abc import Callable

import tensorflow as tf

from layerscope._errors import UsageError
from layerscope.runner._replicas import split_cpu
from layerscope.runner._settings import PIPELINE, RunConfig

_DEFAULT_CPU_STAGES = 2


def host_and_devices(config: RunConfig, warn: Callable[[str], None]) -> tuple[str, list[str]]:
    """Return the host, and the devices that compute: one for each stage, or one to stream to.

    These are GPUs if there are any, and else logical CPUs.
    """
    is_pipeline = config.execution_strategy == PIPELINE
    split_cpu((is_pipeline and config.pipeline_stages) or _DEFAULT_CPU_STAGES)
    cpus, gpus = ([d.name for d in tf.config.list_logical_devices(kind)] for kind in ("CPU", "GPU"))
    advice = (
        "Show it more GPUs."
        if gpus
        else "The runner splits the CPU into logical devices only if TensorFlow has not yet run "
        "anything in the process."
    )
    if not is_pipeline:
        if not gpus and len(cpus) == 1:
            warn(f"TensorFlow has one device, so the host also computes. {advice}")
        return cpus[0], (gpus or cpus[1:] or cpus)[:1]
    devices = gpus or cpus
    if (config.pipeline_stages or 0) > len(devices):
        raise UsageError(
            f"runconfig.pipeline_stages is {config.pipeline_stages}, and each stage needs a "
            f"device, of which TensorFlow has {len(devices)}. {advice}"
        )
    if len(devices) == 1 and not config.pipeline_stages:
        warn(f"TensorFlow has one device, so the pipeline has one stage. {advice}")
    return cpus[0], devices[: config.pipeline_stages]
