"""Records a plain PyTorch loop. The decorator finds the model, the optimizer and the loss."""

import torch
from torch import nn

import layerscope


@layerscope.track
def train(steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(steps):
        x = torch.randn(64, 16)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x[:, :1].sin()).backward()
        optimizer.step()


train(steps=100)
run = layerscope.open_run(train.path)
print(run.stats("grad", "0.weight")[["step", "norm"]].tail())
