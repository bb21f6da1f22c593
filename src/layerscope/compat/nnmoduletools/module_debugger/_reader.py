"""Finds the folders that the debugger has written."""

import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from layerscope.compat.nnmoduletools.module_debugger._folder import Origin


class LogReader:
    """For each device, ``DEVICE_dir`` is its latest folder or None, and ``DEVICE_dirs`` all."""

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,
        devices: Sequence[str] = ("tpu", "cuda"),
        rank: int = 0,
        topic: str | None = None,
    ) -> None:
        self.dir = Path.cwd() if dir is None else Path(dir)
        self.devices = [devices] if isinstance(devices, str) else list(devices)
        self.rank, self.topic = rank, topic

    def get_dir(self, device: str) -> Path | None:
        return next(iter(self.get_dirs(device, 1)), None)

    def get_dirs(self, device: str, max_num: int | None = None) -> list[Path]:
        """Return the device's folders, the latest first."""
        origin = Origin(self.dir, device, self.rank, self.topic)
        return list(islice(filter(origin.wrote, origin.folders()), max_num))

    def __getattr__(self, name: str) -> Any:
        device, _, what = name.rpartition("_")
        if what not in ("dir", "dirs") or device not in vars(self).get("devices", ()):
            raise AttributeError(
                f"LogReader has no {name!r}. It has DEVICE_dir and DEVICE_dirs for each of the "
                "devices that it was given."
            )
        return self.get_dir(device) if what == "dir" else self.get_dirs(device)
