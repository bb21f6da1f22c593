from torch import nn


class Slow(nn.Linear):
    """Takes 20 ms forward and 50 ms backward."""

    def __init__(self, wait):
        super().__init__(6, 3)
        self.wait = wait

    def forward(self, x):
        self.wait(0.02)
        inner = super().forward(x)
        if inner.requires_grad:
            inner.register_hook(lambda _: self.wait(0.05))
        return inner * 2
