"""Callbacks for the stock trainers. Each takes the options of ``watch``."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layerscope.callbacks._keras import KerasCallback
    from layerscope.callbacks._lightning import LightningCallback
    from layerscope.callbacks._transformers import TransformersCallback

__all__ = ["KerasCallback", "LightningCallback", "TransformersCallback"]


def __getattr__(name: str) -> Any:
    """Each is loaded on first use, so that it needs only its own trainer."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = name.removesuffix("Callback").lower()
    return getattr(importlib.import_module(f"{__name__}._{home}"), name)


def __dir__() -> list[str]:
    return __all__
