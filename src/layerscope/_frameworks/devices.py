"""Lets the code for accelerators be tested without one."""

import os


def is_forced() -> bool:
    """Tell whether tensors on the CPU are to be treated as if on an accelerator."""
    return os.environ.get("LAYERSCOPE_DEVICE_PATH") == "1"
