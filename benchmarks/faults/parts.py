"""Data, models and the ordinary loop that the cases share."""

import math
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_diabetes, load_digits, load_wine
from torch import Tensor, nn, optim
from torch.nn import functional as F

from benchmarks.faults.case import seed

VOCAB = 128

Batch = tuple[Tensor, Tensor]

# Data


def standardise(x: Tensor) -> Tensor:
    """Give each column zero mean and unit variance."""
    return (x - x.mean(0)) / x.std(0)


@cache
def digits() -> Batch:
    """Flat 8x8 digit images in [0, 1] and their classes."""
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16).float(), torch.tensor(y).long()


@cache
def wine(raw: bool = False) -> Batch:
    """Wine measurements, standardised unless raw, and their classes."""
    x, y = load_wine(return_X_y=True)
    x = torch.tensor(x).float()
    return x if raw else standardise(x), torch.tensor(y).long()


@cache
def diabetes() -> Batch:
    """Standardised diabetes features and targets."""
    x, y = (torch.tensor(a).float() for a in load_diabetes(return_X_y=True))
    return standardise(x), standardise(y[:, None])


@cache
def text(length: int = 16) -> Batch:
    """Windows of ASCII codes and the same windows one character later."""
    words = " ".join(topics[key] for key in sorted(topics)).split()
    codes = torch.tensor(list(" ".join(words).encode("ascii", "ignore")[:60_000]))
    windows = codes.unfold(0, length + 1, length)
    return windows[:, :-1], windows[:, 1:]


def sample(data: Batch, index: int, size: int = 64) -> Batch:
    """Draw the batch with this index, without using the global generator."""
    generator = torch.Generator().manual_seed(seed() * 100_000 + index)
    rows = torch.randint(len(data[0]), (size,), generator=generator)
    return data[0][rows], data[1][rows]


# Training


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Float32 cross-entropy over the last dimension."""
    return F.cross_entropy(logits.float().flatten(0, -2), target.flatten())


def classify(model: nn.Module, data: Batch, size: int = 64) -> Callable[[int], Tensor]:
    """Return a function from a step to that step's classification loss."""

    def loss_at(step: int) -> Tensor:
        x, y = sample(data, step, size)
        return cross_entropy(model(x), y)

    return loss_at


def fit(
    attach: Callable,
    model: nn.Module,
    optimizer: optim.Optimizer,
    loss_at: Callable[[int], Tensor],
    steps: int = 80,
    scheduler: optim.lr_scheduler.LRScheduler | None = None,
) -> None:
    """Run the ordinary training loop."""
    rec = attach(model, optimizer)
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_at(step)
        loss.backward()
        rec.log(loss=loss.item())
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


def pretrain(model: nn.Module, data: Batch) -> None:
    """Train briefly, before any recorder is attached."""
    optimizer = optim.Adam(model.parameters(), lr=5e-3)
    loss_at = classify(model, data)
    for step in range(60):
        loss_at(step).backward()
        optimizer.step()
        optimizer.zero_grad()


def validate(model: nn.Module, data: Batch) -> float:
    """Return a validation loss, leaving the model in eval mode."""
    model.eval()
    with torch.no_grad():
        return cross_entropy(model(data[0]), data[1]).item()


def split(data: Batch, held_out: int = 200) -> tuple[Batch, Batch]:
    """Split into a training and a validation part."""
    x, y = data
    return (x[held_out:], y[held_out:]), (x[:held_out], y[:held_out])


# Models


def stack(**layers: nn.Module) -> nn.Sequential:
    """Build a Sequential with named children."""
    return nn.Sequential(OrderedDict(layers))


def mlp(inputs: int = 64, outputs: int = 10, act: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """Build a perceptron with two hidden layers."""
    return stack(
        fc1=nn.Linear(inputs, 64),
        act1=act(),
        fc2=nn.Linear(64, 64),
        act2=act(),
        head=nn.Linear(64, outputs),
    )


def convnet() -> nn.Sequential:
    """Build a digit classifier with batch norm and dropout."""
    return stack(
        image=nn.Unflatten(1, (1, 8, 8)),
        conv1=nn.Conv2d(1, 8, 3, padding=1),
        bn1=nn.BatchNorm2d(8),
        act1=nn.ReLU(),
        conv2=nn.Conv2d(8, 16, 3, stride=2, padding=1),
        bn2=nn.BatchNorm2d(16),
        act2=nn.ReLU(),
        flatten=nn.Flatten(),
        drop=nn.Dropout(0.2),
        head=nn.Linear(256, 10),
    )


class LearnedNoise(nn.Module):
    """Adds Gaussian noise whose variance is an unconstrained parameter."""

    def __init__(self, variance: float) -> None:
        super().__init__()
        self.variance = nn.Parameter(torch.tensor(variance))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.variance.sqrt() * torch.randn_like(x)


class UnitLength(nn.Module):
    """Scales rows to a fixed length, with the epsilon outside the root."""

    def forward(self, x: Tensor) -> Tensor:
        return 8 * x / (x.square().sum(-1, keepdim=True).sqrt() + 1e-6)


class PlainSoftmax(nn.Module):
    """Softmax that does not subtract the maximum first."""

    def forward(self, x: Tensor) -> Tensor:
        weights = x.exp()
        return weights.float() / weights.float().sum(-1, keepdim=True)


class PixelRNN(nn.Module):
    """Reads a digit one pixel at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.rnn = nn.RNN(1, 64, batch_first=True)
        self.head = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.rnn(x[..., None])
        return self.head(states[:, -1])


class TwoTowers(nn.Module):
    """Encodes each half of an image; the bottom half's code is detached."""

    def __init__(self) -> None:
        super().__init__()
        self.top = stack(fc=nn.Linear(32, 32), act=nn.GELU())
        self.bottom = stack(fc=nn.Linear(32, 32), act=nn.GELU())
        self.head = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        codes = self.top(x[:, :32]), self.bottom(x[:, 32:]).detach()
        return self.head(torch.cat(codes, dim=1))


class Attention(nn.Module):
    """Two-head self-attention that takes an additive mask."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.softmax = nn.Softmax(-1)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (
            project(x).unflatten(-1, (2, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        weights = self.softmax(q @ k.mT / math.sqrt(q.shape[-1]) + mask)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    """Pre-norm transformer block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = Attention(width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = stack(
            up=nn.Linear(width, 2 * width),
            act=nn.GELU(),
            down=nn.Linear(2 * width, width),
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x), mask)
        return x + self.mlp(self.norm2(x))


class CharTransformer(nn.Module):
    """Causal character model that hands a -inf mask to each block."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, width)
        self.position = nn.Embedding(16, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCAB)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        mask = torch.full((length, length), -math.inf).triu(1)
        x = self.embed(tokens) + self.position(torch.arange(length))
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x))


class CharLSTM(nn.Module):
    """Character LSTM whose output weights are its embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 48)
        self.lstm = nn.LSTM(48, 48, batch_first=True)
        self.head = nn.Linear(48, VOCAB)
        nn.init.normal_(self.embed.weight, std=0.2)
        self.head.weight = self.embed.weight

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embed(tokens))[0])


class LoRA(nn.Module):
    """A frozen linear layer plus a low-rank update that starts at zero."""

    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        self.lora_a = nn.Linear(base.in_features, rank, bias=False)
        self.lora_b = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.lora_b(self.lora_a(x))


class Residual(nn.Module):
    """Residual block whose branch starts at zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, width)
        self.act = nn.ReLU()
        self.down = nn.Linear(width, width)
        nn.init.zeros_(self.down.weight)
        nn.init.zeros_(self.down.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.act(self.up(x)))


class Experts(nn.Module):
    """Top-1 mixture of experts; an expert with no rows is not called."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        gates = self.router(x).softmax(-1)
        choice = torch.multinomial(0.5 * gates + 0.5 / len(self.experts), 1)[:, 0]
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows = choice == index
            if rows.any():
                out[rows] = gates[rows, index, None] * expert(x[rows])
        return x + out
