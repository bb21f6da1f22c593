"""Trains at the suggested learning rate, and at every rate of a grid, for much longer than a trial.

The suggestion must reach 90% of the grid's best fall in the loss on the training set.
`--others` runs three further models, on which the search was not tuned.
"""

import argparse
import copy
import math
import sys
import time
from functools import partial

import numpy as np
import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import nn, optim
from torch.nn import functional as F

import layerscope

STEPS, BATCH, TARGET = 200, 32, 0.9
TOKENS, LENGTH = 16, 10


def digits():
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)


def sequences():
    return torch.randint(TOKENS, (2048, LENGTH))


def token_loss(output, target):
    return F.cross_entropy(output.flatten(0, 1), target.flatten())


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(TOKENS, 32), nn.Embedding(LENGTH, 32)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, 0, batch_first=True, norm_first=True)
        self.head = nn.Linear(32, TOKENS)

    def forward(self, x):
        return self.head(self.block(self.tokens(x) + self.places.weight))


class Rows(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(8, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.rnn(x.view(-1, 8, 8))[0][:, -1])


def mlp():
    model = nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    return model, digits(), F.cross_entropy, optim.SGD


def cnn():
    model = nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(128, 10)),
    )
    return model, digits(), F.cross_entropy, partial(optim.SGD, momentum=0.9)


def transformer():
    x = sequences()
    return Transformer(), (x, x.flip(1)), token_loss, optim.AdamW


def lstm():
    return Rows(), digits(), F.cross_entropy, optim.RMSprop


def autoencoder():
    x, _ = digits()
    model = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 12), nn.Linear(12, 64))
    return model, (x, x), F.mse_loss, optim.Adam


def regression():
    x, y = (torch.tensor(a, dtype=torch.float32) for a in load_diabetes(return_X_y=True))
    model = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten(0))
    return model, (20 * x, y), F.mse_loss, partial(optim.SGD, momentum=0.9, nesterov=True)


def improvement(model, data, batches, loss_fn, make_optimizer, rate):
    model = copy.deepcopy(model)
    optimizer = make_optimizer(model.parameters(), lr=rate)
    before = loss_fn(model(data[0]), data[1]).item()
    for x, y in batches:
        optimizer.zero_grad()
        loss = loss_fn(model(x), y)
        if not loss.isfinite():
            return -math.inf
        loss.backward()
        optimizer.step()
    after = loss_fn(model(data[0]), data[1]).item()
    return before - after if math.isfinite(after) else -math.inf


def check(case, seed):
    torch.manual_seed(seed)
    model, data, loss_fn, make_optimizer = case()

    def draw():
        picks = torch.randint(len(data[0]), (STEPS, BATCH))
        return [(data[0][rows], data[1][rows]) for rows in picks]

    began = time.process_time()
    optimizer = make_optimizer(model.parameters(), lr=1e-3)
    rate = layerscope.find_learning_rate(model, draw(), loss_fn, optimizer).suggestion
    spent = time.process_time() - began
    train = partial(improvement, model, data, draw(), loss_fn, make_optimizer)
    grid = {rate: train(rate) for rate in np.logspace(-5, 1, 19).tolist()}
    best = max(grid, key=grid.get)
    share = train(rate) / grid[best] if rate else 0.0
    passing = sum(gain >= TARGET * grid[best] for gain in grid.values())
    print(
        f"  {case.__name__:12} seed {seed}: suggested {rate or math.nan:<8g} in {spent:4.1f} s, "
        f"grid's best {best:<8.2g}{share:7.1%} of its improvement "
        f"({passing} of {len(grid)} rates pass)",
        flush=True,
    )
    return share >= TARGET


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--others", action="store_true")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    torch.set_num_threads(1)
    cases = (lstm, autoencoder, regression) if options.others else (mlp, cnn, transformer)
    met = [check(case, seed) for case in cases for seed in options.seeds]
    print(f"  {sum(met)} of {len(met)} within 10% of the grid: {'met' if all(met) else 'MISSED'}")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
