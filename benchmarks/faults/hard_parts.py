"""What the hard cases share."""

from torch import nn


class Joined(nn.Module):
    """Hands itself and its inputs to `forward`."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.run = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.run(self, *inputs)
