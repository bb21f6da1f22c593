"""The architectures and tasks that the sweep draws from. All of them read 8x8 digits."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.faults.hard_parts import Joined
from benchmarks.faults.parts import digits, standardise

ACTIVATIONS = {
    "relu": (nn.ReLU, F.relu),
    "gelu": (nn.GELU, F.gelu),
    "silu": (nn.SiLU, F.silu),
    "leaky": (nn.LeakyReLU, F.leaky_relu),
    "tanh": (nn.Tanh, torch.tanh),
    "sigmoid": (nn.Sigmoid, torch.sigmoid),
}


def activation(plan):
    module, function = ACTIVATIONS[plan.act]
    return function if plan.functional else module()


def chain(plan, *layers):
    def forward(m, x):
        for index, layer in enumerate(m.layers):
            x = getattr(m, f"act{index}")(layer(x))
        return x

    acts = {f"act{index}": activation(plan) for index in range(len(layers))}
    return Joined(forward, layers=nn.ModuleList(layers), **acts)


def perceptron(plan, width):
    return chain(plan, nn.Linear(64, width), *(nn.Linear(width, width) for _ in range(plan.depth)))


def bottleneck(plan, width):
    return chain(plan, nn.Linear(64, width), nn.Linear(width, 12), nn.Linear(12, width))


def convolutions(plan, width):
    def block(inputs, outputs, stride):
        conv = nn.Conv2d(inputs, outputs, 3, stride, 1)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs)) if plan.body == "cnn_bn" else conv

    return Joined(
        lambda m, x: m.out(m.convs(x.view(-1, 1, 8, 8)).flatten(1)),
        convs=chain(plan, block(1, 6, 1), block(6, 12, 2)),
        out=nn.Linear(192, width),
    )


def residual(plan, width):
    def forward(m, x):
        x = m.stem(x)
        for block in m.blocks:
            x = x + block(x)
        return x

    blocks = (
        nn.Sequential(chain(plan, nn.Linear(width, width)), nn.Linear(width, width))
        for _ in range(plan.depth + 1)
    )
    return Joined(forward, stem=nn.Linear(64, width), blocks=nn.ModuleList(blocks))


def recurrent(plan, width):
    rnn = (nn.GRU if plan.body == "gru" else nn.LSTM)(16, width, batch_first=True)
    return Joined(lambda m, x: m.rnn(x.view(-1, 4, 16))[0][:, -1], rnn=rnn)


def transformer(plan, width):
    first = plan.body == "pre_norm"
    return Joined(
        lambda m, x: m.block(m.patch(x.view(-1, 4, 16)) + m.position).mean(1),
        patch=nn.Linear(16, width),
        position=nn.Parameter(0.02 * torch.randn(4, width)),
        block=nn.TransformerEncoderLayer(width, 2, 48, 0.1, batch_first=True, norm_first=first),
    )


def embeddings(plan, width):
    return Joined(lambda m, x: m.embed(x).sum(1) / 6, embed=nn.Embedding(96, width))


BODIES = {
    "mlp": perceptron,
    "autoencoder": bottleneck,
    "cnn": convolutions,
    "cnn_bn": convolutions,
    "residual": residual,
    "gru": recurrent,
    "lstm": recurrent,
    "pre_norm": transformer,
    "post_norm": transformer,
    "embeddings": embeddings,
}


class Net(nn.Module):
    """Every body ends in the same few layers, so that a label can name them."""

    def __init__(self, plan, outputs):
        super().__init__()
        self.body = BODIES[plan.body](plan, plan.width)
        self.extra = None
        self.fc = nn.Linear(plan.width, plan.width)
        self.norm = nn.LayerNorm(plan.width) if plan.norm else None
        self.act = activation(plan)
        self.drop = nn.Dropout(0.1) if plan.dropout else None
        self.head = nn.Linear(plan.width, outputs)

    def forward(self, x):
        for part in (self.body, self.extra, self.fc, self.norm, self.act, self.drop, self.head):
            x = x if part is None else part(x)
        return x


def examples(plan):
    """Return the inputs, and targets that suit the task."""
    x, classes = (part[:256] if plan.batch == "full" else part for part in digits())
    code = standardise(x @ torch.randn(64, 8))
    one_hot = F.one_hot(classes, 10).float()
    targets = {"ce": classes, "hinge": classes, "bce": one_hot, "nll": code[:, :4]}
    y = x if plan.body == "autoencoder" else targets.get(plan.task, code)
    if plan.body == "embeddings":
        return (x[:, 16:48] * 2.9).long() + 3 * torch.arange(32), y
    return (x - 0.3) / 0.38 if plan.centred else x, y


def output_width(plan):
    return 64 if plan.body == "autoencoder" else 10 if plan.task in ("ce", "hinge", "bce") else 8


def contrastive(out, y):
    logits = 10 * F.normalize(out) @ F.normalize(y).T
    return F.cross_entropy(logits, torch.arange(len(y)))


LOSSES = {
    "ce": F.cross_entropy,
    "bce": F.binary_cross_entropy_with_logits,
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "hinge": F.multi_margin_loss,
    "nll": lambda out, y: F.gaussian_nll_loss(out[:, :4], y, F.softplus(out[:, 4:]) + 0.02),
    "cosine": lambda out, y: -F.cosine_similarity(out, y).mean(),
    "contrastive": contrastive,
}
