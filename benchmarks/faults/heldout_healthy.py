"""Held-out healthy runs, each of which looks like a fault in some way."""

import copy
from pydoc_data.topics import topics

import torch
import transformers as hf
from torch import nn, optim
from torch.nn import functional as F

from benchmarks.faults import heldout_parts as h
from benchmarks.faults.case import case
from benchmarks.faults.parts import classify, diabetes, digits, fit, mlp, sample, stack


@case()
def distilgpt2_fine_tune(attach):
    """A full fine-tune, with the huge activations and tiny updates of a real model."""
    name = "distilbert/distilgpt2"
    words = " ".join(topics["specialnames"].split()[:400])
    tokens = torch.tensor(hf.AutoTokenizer.from_pretrained(name)(words).input_ids)
    windows = tokens[:192].view(-1, 16)
    model = hf.AutoModelForCausalLM.from_pretrained(name).train()

    def loss_at(step):
        x, _ = sample((windows, windows), step, 2)
        return model(input_ids=x, labels=x, use_cache=False).loss

    fit(attach, model, optim.AdamW(model.parameters(), lr=2e-5, fused=True), loss_at, 20)


@case()
def gan(attach):
    """Two models, two optimizers, and a loss that does not fall."""
    gen, critic = h.Chain(8, 48, 64), h.Chain(64, 48, 1, act=F.leaky_relu)
    first, second = (h.adam(model, 1e-3, betas=(0.5, 0.999)) for model in (critic, gen))
    rec = attach({"gen": gen, "critic": critic}, [first, second])
    for step in range(150):
        real, _ = sample(digits(), step)
        fake = gen(torch.randn(64, 8)).sigmoid()
        first.zero_grad()
        (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
        first.step()
        second.zero_grad()
        loss = F.softplus(-critic(fake)).mean()
        loss.backward()
        second.step()
        rec.log(loss=loss.item())


@case()
def gaussian_vae(attach):
    """The loss crosses zero and goes on falling."""
    model = nn.ModuleDict({"encode": h.Chain(64, 48, 16), "decode": h.Chain(8, 48, 128)})

    def loss_at(step):
        x, _ = sample(digits(), step)
        mean, log_var = model.encode(x).chunk(2, 1)
        code = mean + (log_var / 2).exp() * torch.randn_like(mean)
        centre, spread = model.decode(code).chunk(2, 1)
        error = F.gaussian_nll_loss(centre, x, 0.01 + F.softplus(spread), reduction="sum")
        return (error + (mean.square() + log_var.exp() - log_var - 1).sum() / 2) / len(x)

    fit(attach, dict(model.items()), h.adam(model), loss_at, 150)


@case()
def hinge_reaches_zero(attach):
    """Once the margin is met, most batches have no loss and no gradient."""
    model = h.Chain(64, 32, 1, act=F.relu)
    x, y = digits()
    data = x[y < 2], 2.0 * y[y < 2, None] - 1

    def loss_at(step):
        x, sign = sample(data, step, 32)
        return F.relu(1 - sign * model(x)).mean()

    h.train(attach, model, loss_at, 150, 5e-3)


@case()
def raw_regression_targets(attach):
    """Targets near 150 make a large loss, large gradients and growing outputs."""
    model = h.Chain(10, 64, 64, 1, act=F.silu)

    def loss_at(step):
        x, y = sample(diabetes(), step)
        return F.mse_loss(model(x), 152 + 77 * y)

    h.train(attach, model, loss_at, 200, 5e-3)


@case()
def batches_of_two(attach):
    """The loss swings widely from one pair of examples to the next."""
    model = h.Chain(64, 48, 10)
    h.train(attach, model, classify(model, digits(), 2), 300)


@case()
def heavy_tailed_targets(attach):
    """Student's t noise on the targets gives the loss a long tail."""
    model = h.Chain(10, 32, 1)
    noise = torch.distributions.StudentT(4.0)

    def loss_at(step):
        x, _ = sample(diabetes(), step, 16)
        return F.mse_loss(model(x), x[:, :1] - x[:, 2:3] + 0.3 * noise.sample((16, 1)))

    h.train(attach, model, loss_at, 200)


@case()
def gradual_unfreezing(attach):
    """ViT's backbone joins the optimizer at step 25."""
    model = h.vit()
    h.warm_up(model, h.image_class(model), 25)
    model.classifier.reset_parameters()
    model.vit.requires_grad_(False)
    optimizer = h.adam(model.classifier, 5e-3)

    def unfreeze():
        model.vit.requires_grad_(True)
        optimizer.add_param_group({"params": list(model.vit.parameters()), "lr": 5e-4})

    fit(attach, model, optimizer, h.with_event(h.image_class(model), 25, unfreeze), 55)


@case()
def head_widened(attach):
    """At step 40 a wider copy replaces the head, in the optimizer too."""
    model = h.PlainCNN()
    optimizer = h.adam(model)

    def widen():
        wider = nn.Linear(96, 12)
        wider.weight[:10], wider.bias[:10] = model.fc.weight, model.fc.bias
        model.fc = wider
        optimizer.add_param_group({"params": list(wider.parameters())})

    fit(attach, model, optimizer, h.with_event(h.image_class(model), 40, widen), 90)


@case()
def layers_rebalanced(attach):
    """At step 50 scale moves between two layers, and the function stays the same."""
    model = h.PlainCNN()

    def rebalance():
        model.conv1.weight.mul_(4)
        model.conv1.bias.mul_(4)
        model.conv2.weight.div_(4)

    h.train(attach, model, h.with_event(h.image_class(model), 50, rebalance), 100, 2e-3)


@case()
def warm_restarts(attach):
    """The rate falls to nearly nothing and leaps back, twice."""
    model = h.llama()
    optimizer = optim.AdamW(model.parameters(), lr=3e-3)
    schedule = optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 22)
    fit(attach, model, optimizer, h.next_token(model), 66, schedule)


@case()
def one_cycle(attach):
    """The rate peaks at 0.1 and ends at 4e-7."""
    model = h.ResNet()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=81)
    fit(attach, model, optimizer, h.image_class(model), 80, schedule)


class ScaledBranch(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.branch = h.Chain(32, 48, 32)
        self.scale = nn.Parameter(scale)

    def forward(self, x):
        return x + self.scale * self.branch(self.norm(x))


@case()
def layer_scale_and_rezero(attach):
    """Branches start with gradients a million times smaller than the trunk's, or none."""
    scales = [torch.full((32,), 1e-6), torch.zeros(()), torch.full((32,), 1e-6)]
    blocks = nn.Sequential(*map(ScaledBranch, scales))
    model = stack(stem=nn.Linear(64, 32), blocks=blocks, out=nn.Linear(32, 10))
    h.train(attach, model, classify(model, digits()), 90)


@case()
def frozen_batch_norm(attach):
    """A fine-tune keeps every batch norm fixed and in eval mode, on purpose."""
    model = h.ResNet()
    h.warm_up(model, h.image_class(model))
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.requires_grad_(False).eval()
    h.train(attach, model, h.image_class(model, change=lambda _, x: x.flip(-1)), 60, 1e-3)


def fit_student(attach, student, teacher, follow):
    optimizer = h.adam(student)
    rec = attach({"student": student, "teacher": teacher}, optimizer)
    for step in range(80):
        x, y = sample(h.images(), step, 32)
        with torch.no_grad():
            soft = teacher(x).softmax(-1)
        logits = student(x)
        gap = F.kl_div(logits.log_softmax(-1), soft, reduction="batchmean")
        loss = F.cross_entropy(logits, y) + 0.3 * gap
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if follow:
            with torch.no_grad():
                for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
                    slow.lerp_(fast, follow)
        rec.log(loss=loss.item())


@case()
def ema_teacher(attach):
    """The teacher's weights move with no gradient and no optimizer."""
    student = h.RowReader(nn.GRU)
    fit_student(attach, student, copy.deepcopy(student).requires_grad_(False).eval(), 0.1)


@case()
def distillation(attach):
    """The teacher is in eval mode and under `no_grad`, but was never marked as frozen."""
    teacher = h.ResNet()
    h.warm_up(teacher, h.image_class(teacher))
    fit_student(attach, h.PlainCNN(), teacher.eval(), 0)


@case()
def pure_bf16_learns(attach):
    """Updates are large enough for bfloat16, except on norm weights near 1."""
    model = h.gpt2().bfloat16()
    h.train(attach, model, h.next_token(model, 4), 45)


@case()
def scaler_keeps_probing(attach):
    """The loss scale grows until it overflows, so steps are skipped in mid-run."""
    model = h.Chain(64, 32, 32, 10)
    optimizer = h.adam(model)
    scaler = torch.amp.GradScaler("cpu", growth_interval=8)
    loss_at = classify(model, digits(), 32)
    rec = attach(model, optimizer)
    for step in range(110):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_at(step)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        rec.log(loss=loss.item())


@case()
def sparse_relu_code(attach):
    """Nearly nine in ten activations are zero, yet every unit fires for some inputs."""
    model = stack(
        encode=nn.Linear(64, 96),
        norm=nn.BatchNorm1d(96),
        relu=nn.ReLU(),
        out=nn.Linear(96, 10),
    )
    nn.init.constant_(model.norm.bias, -1.5)
    h.train(attach, model, classify(model, digits()), 100)


@case()
def high_rate_that_works(attach):
    """Adam at 0.03 makes steps nearly as large as the weights, and batch norm copes."""
    model = h.ResNet()
    h.train(attach, model, h.image_class(model, 64), 60, 0.03)


class NormalisingCNN(h.PlainCNN):
    def forward(self, x):
        return super().forward((x - 78) / 96)


@case()
def bytes_normalised_inside(attach):
    """Pixels from 0 to 255 are standardised by the model's first line."""
    model = NormalisingCNN()
    h.train(attach, model, h.image_class(model, change=lambda _, x: 255 * x), 80)


@case()
def tanh_to_convergence(attach):
    """A confident tanh network drives many units towards -1 and 1."""
    model = mlp(act=nn.Tanh)
    h.train(attach, model, classify(model, digits(), 128), 350, 1e-2)


class TwoTasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = h.Chain(64, 48, 32)
        self.heads = nn.ModuleList([nn.Linear(32, 10), nn.Linear(32, 64)])

    def forward(self, x, task):
        return self.heads[task](self.trunk(x))


@case()
def tasks_in_turn(attach):
    """Each head rests for five steps at a time, and the two losses differ in size."""
    model = TwoTasks()

    def loss_at(step):
        x, y = sample(digits(), step)
        return F.mse_loss(model(x, 1), x) if step // 5 % 2 else F.cross_entropy(model(x, 0), y)

    h.train(attach, model, loss_at, 120)


@case()
def policy_gradient(attach):
    """REINFORCE on a bandit: the loss is noise near zero, and rollouts have no gradients."""
    model = h.Chain(64, 48, 10, act=torch.tanh)

    def loss_at(step):
        x, y = sample(digits(), step, 128)
        with torch.no_grad():
            action = torch.multinomial(model(x).softmax(-1), 1)[:, 0]
        reward = (action == y).float()
        surprise = F.cross_entropy(model(x), action, reduction="none")
        return ((reward - reward.mean()) * surprise).mean()

    h.train(attach, model, loss_at, 150)


@case()
def t5_with_adafactor(attach):
    """Sparse ReLUs, tied embeddings, and updates scaled to each weight."""
    model = h.t5()
    fit(attach, model, optim.Adafactor(model.parameters(), lr=1e-2), h.continuation(model), 45)


@case()
def bert_masked_tokens(attach):
    """A padding row and a token type are never used, and key biases get no true gradient."""
    model = h.bert()
    optimizer = optim.AdamW(model.parameters(), lr=2e-3)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, 10, 60)
    fit(attach, model, optimizer, h.masked_token(model), 60, schedule)
