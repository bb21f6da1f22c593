"""Plain faults, chosen with the rules in view because they are likely to slip past them."""

import torch
from torch import nn, optim
from torch.nn import functional as F

from benchmarks.faults import heldout_parts as h
from benchmarks.faults import parts as p
from benchmarks.faults.case import case
from benchmarks.faults.hard_parts import Joined
from benchmarks.faults.parts import classify, cross_entropy, digits, fit, mlp, sample, stack


def towers(join=lambda left, right: torch.cat([left, right], 1)):
    def forward(m, x):
        return m.head(join(m.left(x[:, :32]), m.right(x[:, 32:])))

    return Joined(forward, left=mlp(32, 16), right=mlp(32, 16), head=nn.Linear(32, 10))


def own_rate(model, part, rate, usual=3e-3):
    rest = [w for w in model.parameters() if all(w is not other for other in part.parameters())]
    return optim.Adam([{"params": rest}, {"params": part.parameters(), "lr": rate}], usual)


def train_with(attach, model, step, event, steps=70):
    h.train(attach, model, h.with_event(classify(model, digits()), step, event), steps)


@case("update_too_large", layers=("fc2",), steps=(0, 3))
def one_group_far_too_fast(attach):
    model = mlp()
    fit(attach, model, own_rate(model, model.fc2, 3.0), classify(model, digits()), 50)


@case("update_too_small", "not_updated", layers=("fc2",), steps=(0, 10))
def one_group_far_too_slow(attach):
    model = mlp()
    fit(attach, model, own_rate(model, model.fc2, 1e-8), classify(model, digits()), 60)


@case("update_too_large", steps=(0, 4))
def adam_at_a_tenth(attach):
    model = h.gpt2()
    h.train(attach, model, h.next_token(model), 30, 0.1)


@case("update_too_large", "exploding_gradient", steps=(0, 8))
def regression_diverges_to_nan(attach):
    model = mlp(10, 1)

    def loss_at(step):
        x, y = sample(p.diabetes(), step)
        return F.mse_loss(model(x), y)

    fit(attach, model, optim.SGD(model.parameters(), 1.5), loss_at, 30)


@case("update_too_small", steps=(8, 25))
def epoch_schedule_stepped_each_batch(attach):
    model = mlp()
    optimizer = h.adam(model, 1e-3)
    decay = optim.lr_scheduler.StepLR(optimizer, 5, 0.1)
    fit(attach, model, optimizer, classify(model, digits()), 90, decay)


@case("dead_units", layers=("fc2", "act2"), steps=(0, 5))
def two_thirds_dead_from_the_start(attach):
    model = mlp()
    model.fc2.bias.data[:40] = -10
    h.train(attach, model, classify(model, digits()))


@case("dead_units", layers=("fc1", "act1"), steps=(30, 32))
def dead_then_stalled(attach):
    model = mlp()
    train_with(attach, model, 30, lambda: model.fc1.bias.fill_(-20))


@case("dead_units", layers=("fc2", "act2"), steps=(0, 5))
def silu_pushed_negative(attach):
    model = mlp(act=nn.SiLU)
    model.fc2.bias.data.fill_(-30)
    h.train(attach, model, classify(model, digits()))


@case("dead_units", layers=("fc2", "act2"), steps=(0, 5))
def dead_with_small_batches(attach):
    model = mlp()
    model.fc2.bias.data[:55] = -10
    h.train(attach, model, classify(model, digits(), 4))


@case("saturated_units", layers=("fc1", "act1"), steps=(30, 32))
def tanh_weights_blown_up(attach):
    model = mlp(act=nn.Tanh)
    train_with(attach, model, 30, lambda: model.fc1.weight.mul_(30))


@case("saturated_units", layers=("head", "squash"), steps=(0, 5))
def output_sigmoid_pinned(attach):
    model = stack(body=mlp(64, 32), head=nn.Linear(32, 64), squash=nn.Sigmoid())
    model.head.bias.data.fill_(12)

    def loss_at(step):
        x, _ = sample(digits(), step)
        return F.mse_loss(model(x), x)

    h.train(attach, model, loss_at, 40, 1e-3)


@case("vanishing_gradient", steps=(0, 5))
def six_sigmoids(attach):
    model = h.Chain(64, *[32] * 6, 10, act=torch.sigmoid)
    fit(attach, model, optim.SGD(model.parameters(), 0.1), classify(model, digits()), 40)


@case("vanishing_gradient", steps=(0, 5))
def second_tower_fades(attach):
    model = towers()
    model.right = h.Chain(*[32] * 11, 16, act=torch.sigmoid)
    fit(attach, model, optim.SGD(model.parameters(), 0.1), classify(model, digits()), 40)


@case("exploding_gradient", "activation_growth", steps=(0, 3))
def unit_normal_init_with_clipping(attach):
    model = h.Chain(64, *[48] * 4, 10, act=F.relu)
    for layer in model.layers:
        nn.init.normal_(layer.weight)
    optimizer = h.adam(model, 1e-3)
    optimizer.register_step_pre_hook(lambda *_: clip(model))
    fit(attach, model, optimizer, classify(model, digits()), 40)


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)


@case("exploding_gradient", steps=(0, 5))
def chaotic_rnn_with_clipping(attach):
    model = p.PixelRNN()
    nn.init.normal_(model.rnn.weight_hh_l0, std=0.5)
    optimizer = h.adam(model, 1e-4)
    optimizer.register_step_pre_hook(lambda *_: clip(model))
    fit(attach, model, optimizer, classify(model, digits(), 16), 25)


@case("exploding_gradient", "update_too_large", steps=(30, 33))
def recurrent_weights_grow(attach):
    model = p.PixelRNN()
    grow = h.with_event(classify(model, digits(), 16), 30, lambda: model.rnn.weight_hh_l0.mul_(8))
    h.train(attach, model, grow, 50, 1e-4)


def inflated(attach, model, factor_at, steps):
    base = classify(model, digits())

    def loss_at(step):
        with torch.no_grad():
            for weight in model.fc2.parameters():
                weight.mul_(factor_at(step))
        return base(step)

    h.train(attach, model, loss_at, steps)


def normed():
    layers = {"fc1": nn.Linear(64, 64), "act": nn.ReLU(), "fc2": nn.Linear(64, 64)}
    return stack(**layers, norm=nn.LayerNorm(64), head=nn.Linear(64, 10))


@case("activation_growth", layers=("fc2",), steps=(20, 70))
def linear_growth(attach):
    inflated(attach, normed(), lambda step: 1 + 1 / (step - 19.8) if step >= 20 else 1, 100)


@case("activation_growth", layers=("fc2",), steps=(10, 45))
def growth_ends_in_overflow(attach):
    model = normed()
    model.fc2.register_forward_hook(lambda _, __, out: out.half().float())
    inflated(attach, model, lambda step: 1.25 if step >= 10 else 1, 75)


@case("input_scale", layers=("", "right", "right.fc1"), steps=(0, 2))
def second_input_raw(attach):
    def forward(m, a, b):
        return m.head(torch.cat([m.left(a), m.right(b)], 1))

    model = Joined(forward, left=mlp(32, 16), right=mlp(32, 16), head=nn.Linear(32, 10))

    def loss_at(step):
        x, y = sample(digits(), step)
        return cross_entropy(model(x[:, :32], 255 * x[:, 32:]), y)

    h.train(attach, model, loss_at, 40)


@case("input_scale", layers=("", "fc1"), steps=(40, 41))
def divided_by_255_twice(attach):
    model = mlp()

    def loss_at(step):
        x, y = sample(digits(), step)
        return cross_entropy(model(x / 255 if step >= 40 else x), y)

    h.train(attach, model, loss_at, 80)


@case("non_finite", layers=("",), steps=(20, 20))
def functional_log_between_layers(attach):
    floor = torch.tensor(9.0)
    model = towers(lambda left, right: torch.cat([left, (right + floor).log()], 1))
    train_with(attach, model, 20, lambda: floor.fill_(-9), 25)


@case("non_finite", layers=("",), steps=(20, 20))
def functional_root_at_zero(attach):
    keep = torch.ones(16)
    model = towers(lambda left, right: torch.cat([left, (right.square() * keep).sqrt()], 1))
    train_with(attach, model, 20, lambda: keep[:1].zero_(), 25)


@case("no_gradient", layers=("right", "right.fc1", "right.fc2", "right.head"), steps=(25, 27))
def branch_weighted_by_zero(attach):
    share = torch.tensor(1.0)
    model = towers(lambda left, right: torch.cat([left, share * right], 1))
    train_with(attach, model, 25, share.zero_, 60)


@case("not_updated", layers=("fc1",), steps=(30, 32))
def unfrozen_but_not_optimised(attach):
    model = mlp()
    model.fc1.requires_grad_(False)
    optimizer = optim.Adam([w for w in model.parameters() if w.requires_grad], 3e-3)
    thaw = h.with_event(classify(model, digits()), 30, model.fc1.requires_grad_)
    fit(attach, model, optimizer, thaw, 60)


@case("loss_spike", steps=(60, 60))
def hinge_labels_flipped_for_three_steps(attach):
    model = mlp(64, 1)

    def loss_at(step):
        x, y = sample(digits(), step)
        sign = (2 * (y < 5) - 1) * (-1 if 60 <= step < 63 else 1)
        return (1 - sign * model(x)[:, 0]).relu().mean()

    h.train(attach, model, loss_at, 100)


@case("loss_spike", steps=(30, 30))
def bad_batch_in_every_epoch(attach):
    model = mlp()

    def loss_at(step):
        x, y = sample(digits(), step)
        return cross_entropy(model(x), y.roll(1) if step >= 30 and step % 15 == 0 else y)

    h.train(attach, model, loss_at, 100, 1e-2)


@case("gradient_not_cleared", steps=(0, 3))
def never_cleared_under_clipping(attach):
    model = mlp()
    optimizer, loss_at = h.adam(model), classify(model, digits())
    rec = attach(model, optimizer)
    for step in range(40):
        for part in range(2):
            loss = loss_at(2 * step + part) / 2
            loss.backward()
        clip(model)
        optimizer.step()
        rec.log(loss=loss)
