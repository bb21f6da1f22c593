"""The healthy runs that the rules were written against."""

import torch
from torch import Tensor, nn, optim

from benchmarks.faults.case import case
from benchmarks.faults.parts import (
    VOCAB,
    CharLSTM,
    CharTransformer,
    Experts,
    LoRA,
    Residual,
    classify,
    convnet,
    cross_entropy,
    digits,
    fit,
    mlp,
    pretrain,
    split,
    stack,
    text,
    validate,
    wine,
)


@case()
def frozen_backbone(attach) -> None:
    """A new head trains on a frozen backbone, kept in eval mode on purpose."""
    backbone = convnet()
    pretrain(backbone, digits())
    backbone.head = nn.Identity()
    backbone.requires_grad_(False).eval()
    model = stack(backbone=backbone, head=nn.Linear(256, 10))
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    fit(attach, model, optimizer, classify(model, digits()))


@case()
def lora_adapters(attach) -> None:
    """LoRA adapts to transposed digits; A has no gradient while B is zero."""
    model = mlp(act=nn.GELU)
    x, y = digits()
    pretrain(model, (x, y))
    model.requires_grad_(False)
    model.fc1, model.fc2 = LoRA(model.fc1), LoRA(model.fc2)
    transposed = x.view(-1, 8, 8).mT.flatten(1)
    optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3)
    fit(attach, model, optimizer, classify(model, (transposed, y)), 120)


@case()
def zero_init_with_warmup(attach) -> None:
    """Zero branches and head; the rate rises from 0 and falls back to 0."""
    model = stack(
        stem=nn.Linear(64, 48),
        block1=Residual(48),
        block2=Residual(48),
        head=nn.Linear(48, 10),
    )
    nn.init.zeros_(model.head.weight)
    optimizer = optim.AdamW(model.parameters(), lr=4e-3)
    scheduler = optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(step / 25, (149 - step) / 124)
    )
    fit(attach, model, optimizer, classify(model, digits()), 150, scheduler)


@case()
def accumulation_and_clipping(attach) -> None:
    """Four micro-batches make a step, and the sum is clipped."""
    model = mlp()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loss_at = classify(model, digits(), 16)
    rec = attach(model, optimizer)
    for step in range(100):
        loss = torch.zeros(())
        for part in range(4):
            share = loss_at(4 * step + part) / 4
            share.backward()
            loss += share.detach()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        rec.log(loss=loss.item())
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


@case()
def sparse_embedding(attach) -> None:
    """Integer tokens index a large table whose gradient is sparse."""
    model = stack(embed=nn.Embedding(VOCAB * VOCAB, 16, sparse=True), head=nn.Linear(16, VOCAB))
    x, y = text()
    pairs = x[:, :-1] * VOCAB + x[:, 1:]
    optimizer = optim.SGD(model.parameters(), lr=2.0)
    fit(attach, model, optimizer, classify(model, (pairs, y[:, 1:]), 32), 120)


@case()
def idle_experts(attach) -> None:
    """With 16 rows for 8 experts, some experts sit out most steps."""
    model = stack(
        stem=nn.Linear(64, 32),
        act=nn.GELU(),
        moe=Experts(32, 8),
        head=nn.Linear(32, 10),
    )
    optimizer = optim.Adam(model.parameters(), lr=4e-3)
    fit(attach, model, optimizer, classify(model, digits(), 16), 150)


@case()
def tied_lstm(attach) -> None:
    """An LSTM returns tuples and shares one weight between two modules."""
    model = CharLSTM()
    optimizer = optim.Adam(model.parameters(), lr=5e-3)
    fit(attach, model, optimizer, classify(model, text(), 16), 120)


@case()
def batch_norm_with_validation(attach) -> None:
    """Biases before batch norm get no true gradient; validation is done right."""
    model = convnet()
    training, validation = split(digits())
    usual_loss = classify(model, training)

    def loss_at(step: int) -> Tensor:
        if step % 20 == 0:
            validate(model, validation)
            model.train()
        return usual_loss(step)

    optimizer = optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    fit(attach, model, optimizer, loss_at, 100)


@case()
def masked_transformer(attach) -> None:
    """Modules receive -inf masks, and key biases get no true gradient."""
    model = CharTransformer()
    optimizer = optim.AdamW(model.parameters(), lr=3e-3)
    fit(attach, model, optimizer, classify(model, text(), 16), 120)


@case()
def bf16_autocast(attach) -> None:
    """Activations are bfloat16 while the weights stay float32."""
    model = mlp(act=nn.GELU)
    usual_loss = classify(model, digits())

    def loss_at(step: int) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return usual_loss(step)

    fit(attach, model, optim.AdamW(model.parameters(), lr=2e-3), loss_at, 100)


@case()
def grad_scaler_warmup(attach) -> None:
    """The loss scale starts too high, so early steps overflow and are skipped."""
    model = mlp()
    optimizer = optim.Adam(model.parameters(), lr=2e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    loss_at = classify(model, digits())
    rec = attach(model, optimizer)
    for step in range(100):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_at(step)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        rec.log(loss=loss.item())
        scaler.step(optimizer)
        scaler.update()


@case()
def converges_to_zero(attach) -> None:
    """Separable data drives the loss, gradients and updates towards zero."""
    model = mlp(13, 3)
    x, y = wine()
    optimizer = optim.Adam(model.parameters(), lr=5e-3)
    fit(attach, model, optimizer, lambda _: cross_entropy(model(x), y), 400)
