"""A small healthy training for the tests of alerts."""

import torch
from torch import nn


class Training:
    def __init__(self):
        torch.manual_seed(0)
        self.model = self.call = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)
        self.parts = self.model, self.optimizer

    def run(self, rec, steps, factor=1.0, logged=1.0, clear=True):
        for _ in range(steps):
            if clear:
                self.optimizer.zero_grad()
            x = torch.randn(32, 4)
            loss = (self.call(x * factor) - x[:, :1]).square().mean()
            loss.backward()
            self.optimizer.step()
            rec.log(loss=loss.item() * logged)
