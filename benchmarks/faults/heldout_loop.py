"""Held-out faults in the wiring of a model or its training loop."""

import copy

import torch
from torch import nn, optim
from torch.nn import functional as F

from benchmarks.faults import heldout_parts as h
from benchmarks.faults.case import case
from benchmarks.faults.parts import digits, fit, sample, stack, text


@case("no_gradient", layers=("encode", "encode.layers.0", "encode.layers.1"), steps=(0, 2))
def rounded_code(attach):
    """Rounding with no straight-through estimator gives the encoder zero gradients."""
    model = stack(encode=h.Chain(64, 32, 16), decode=h.Chain(16, 32, 64))
    model.encode.register_forward_hook(lambda _, __, code: (8 * code).round() / 8)

    def loss_at(step):
        x, _ = sample(digits(), step)
        return F.mse_loss(model(x), x)

    h.train(attach, model, loss_at)


GPT_MLP = tuple(f"transformer.h.1.{part}" for part in ("mlp", "mlp.c_fc", "mlp.c_proj", "ln_2"))


@case("no_gradient", layers=(*GPT_MLP, "transformer.h.1"), steps=(20, 22))
def logging_hook_detaches(attach):
    """A hook, added at step 20, returns the detached output that it meant to log."""
    model = h.gpt2()

    def add_hook():
        model.transformer.h[1].mlp.register_forward_hook(lambda _, __, out: out.detach())

    h.train(attach, model, h.with_event(h.next_token(model), 20, add_hook), 45)


BERT_OUTPUT = tuple(f"bert.encoder.layer.1.output{part}" for part in ("", ".dense", ".LayerNorm"))


@case("not_updated", layers=BERT_OUTPUT, steps=(0, 2))
def name_filter_too_wide(attach):
    """A filter on names keeps one of BERT's sublayers out of the optimizer."""
    model = h.bert()
    kept = [p for name, p in model.named_parameters() if "1.output" not in name]
    fit(attach, model, optim.AdamW(kept, lr=3e-3), h.masked_token(model), 35)


@case("not_updated", "update_too_small", layers=("rnn",), steps=(0, 2))
def group_rate_left_at_zero(attach):
    """A hand-made warm-up raises only the first group's rate."""
    model = h.RowReader(nn.GRU)
    rest = [*model.project.parameters(), *model.out.parameters()]
    optimizer = optim.Adam([{"params": rest}, {"params": model.rnn.parameters()}], lr=0.0)
    optimizer.param_groups[0]["lr"] = 5e-3
    fit(attach, model, optimizer, h.image_class(model), 70)


@case("not_updated", "no_gradient", steps=(0, 2))
def optimizer_of_the_original(attach):
    """The model is a copy, and the optimizer holds the original's weights."""
    original = h.ResNet()
    model = copy.deepcopy(original)
    usual_loss = h.image_class(model)

    def loss_at(step):
        model.zero_grad()
        return usual_loss(step)

    fit(attach, model, h.adam(original), loss_at, 35)


@case("update_too_large", steps=(25, 28))
def schedule_jumps(attach):
    """At step 25 a schedule multiplies ViT's rate by 300."""
    model = h.vit()
    optimizer = h.adam(model, 2e-3)
    schedule = optim.lr_scheduler.MultiStepLR(optimizer, [25], gamma=300)
    fit(attach, model, optimizer, h.image_class(model, 16), 45, schedule)


@case("update_too_large", steps=(0, 3))
def rmsprop_at_an_sgd_rate(attach):
    """RMSprop at 0.3 moves every weight by 3 in its first step."""
    model = h.RowReader(nn.LSTM)
    fit(attach, model, optim.RMSprop(model.parameters(), lr=0.3), h.image_class(model), 40)


@case("update_too_small", steps=(0, 10))
def sgd_at_an_adam_rate(attach):
    """Plain SGD at 1e-5 leaves a new GPT-2 where it began."""
    model = h.gpt2()
    fit(attach, model, optim.SGD(model.parameters(), lr=1e-5), h.next_token(model), 60)


@case("update_too_small", steps=(0, 10))
def clipped_to_nothing(attach):
    """A clipping norm of 1e-5 starves SGD."""
    model = h.PlainCNN()
    optimizer = optim.SGD(model.parameters(), lr=0.05)
    loss_at = h.image_class(model)
    rec = attach(model, optimizer)
    for step in range(80):
        optimizer.zero_grad()
        loss = loss_at(step)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-5)
        optimizer.step()
        rec.log(loss=loss.item())


def fit_clearing(attach, model, optimizers, loss_at, clear, steps):
    rec = attach(model, optimizers)
    for step in range(steps):
        clear(step)
        loss = loss_at(step)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        rec.log(loss=loss.item())


@case("gradient_not_cleared", steps=(0, 3))
def second_optimizer_not_cleared(attach):
    """Of two optimizers, only the head's is cleared."""
    model = h.ResNet()
    body = [p for name, p in model.named_parameters() if not name.startswith("fc")]
    both = [optim.Adam(body, lr=1e-3), h.adam(model.fc)]
    fit_clearing(attach, model, both, h.image_class(model), lambda _: both[1].zero_grad(), 45)


@case("gradient_not_cleared", steps=(19, 23))
def clearing_only_in_warmup(attach):
    """`zero_grad` is indented into the warm-up branch."""
    model = h.llama()
    optimizer = h.adam(model, 1e-3)

    def clear(step):
        if step < 20:
            optimizer.zero_grad()

    fit_clearing(attach, model, [optimizer], h.next_token(model), clear, 45)


@case("loss_spike", steps=(55, 55))
def garbage_tokens(attach):
    """One batch of GPT-2's text is random bytes."""
    model = h.gpt2()

    def loss_at(step):
        x, _ = sample(text(), step, 16)
        if step == 55:
            x = torch.randint_like(x, 128)
        return model(input_ids=x, labels=x, use_cache=False).loss

    h.train(attach, model, loss_at, 68, 5e-3)


@case("loss_spike", steps=(70, 70))
def targets_in_other_units(attach):
    """For one batch an autoencoder's targets are five times too large."""
    model = h.Chain(64, 32, 12, 32, 64)

    def loss_at(step):
        x, _ = sample(digits(), step)
        return F.l1_loss(model(x), x * (5 if step == 70 else 1))

    h.train(attach, model, loss_at, 100)


@case("wrong_mode", steps=(0, 1))
def loaded_in_eval_mode(attach):
    """BERT trains in eval mode, as `from_pretrained` leaves it, so its dropout is off."""
    model = h.bert().eval()
    h.train(attach, model, h.masked_token(model), 35)


@case("wrong_mode", steps=(22, 23))
def export_leaves_eval(attach):
    """An export at step 22 switches a ResNet to eval mode, with no validation pass."""
    model = h.ResNet()
    h.train(attach, model, h.with_event(h.image_class(model), 22, model.eval), 50)
