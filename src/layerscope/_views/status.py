"""Says in words how a run ended."""

from collections.abc import Mapping
from typing import Any


def describe_status(meta: Mapping[str, Any]) -> str:
    """Return a run's status with its cause, as in "failed with MemoryError", from ``Run.meta``."""
    status, error = str(meta["status"]), meta["attempts"][-1]["error"]
    if status == "interrupted":
        return f"interrupted by {error or 'a kill or a crash'}"
    if status == "stopped" and error:
        return f"stopped because of {error}"
    return f"failed with {error}" if status == "failed" and error else status
