"""Records a sweep of twelve runs, of which five are broken by their learning rates, and lists it.

Afterwards, try `layerscope list sweep` and `layerscope ui sweep`.
"""

import torch
from torch import nn

import layerscope

SWEEP = {
    torch.optim.SGD: [1e-7, 0.003, 0.01, 0.03, 0.3, 3.0],
    torch.optim.Adam: [1e-8, 3e-4, 1e-3, 3e-3, 0.01, 1.0],
}


def batch(size):
    x = torch.randn(size, 16)
    return x, x[:, :1].sin() + x[:, 1:2] * x[:, 2:3]


def train(algorithm, lr):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )
    momentum = {"momentum": 0.9} if algorithm is torch.optim.SGD else {}
    optimizer = algorithm(model.parameters(), lr, **momentum)
    held_out, answers = batch(512)
    path = f"sweep/{algorithm.__name__.lower()}-{lr:g}"
    hparams = {"optimizer": algorithm.__name__, "lr": lr, "batch_size": 64}
    with layerscope.watch(model, optimizer, path=path, hparams=hparams, quiet=True) as rec:
        for step in range(200):
            x, y = batch(64)
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            rec.log(loss=loss)
            if step % 20 == 19:
                with torch.no_grad():
                    rec.log(val_loss=nn.functional.mse_loss(model(held_out), answers))


for algorithm, rates in SWEEP.items():
    for lr in rates:
        train(algorithm, lr)

runs = layerscope.list_runs("sweep")
print(runs[["run", "lr", "best_val_loss", "finding"]].sort_values("best_val_loss"))
