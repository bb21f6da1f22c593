"""torchember's names. ``python -m layerscope.compat.torchember`` shows what they record."""

from layerscope.compat.torchember import core

__all__ = ["core"]
