"""Sound practice, chosen with the rules in view because it is likely to trip them."""

import copy

import torch
import transformers as hf
from torch import nn, optim
from torch.nn import functional as F
from torch.nn.utils import prune

from benchmarks.faults import heldout_parts as h
from benchmarks.faults import parts as p
from benchmarks.faults.case import case
from benchmarks.faults.hard_parts import Joined
from benchmarks.faults.parts import classify, cross_entropy, digits, fit, mlp, sample, stack


def trained():
    model = mlp()
    p.pretrain(model, digits())
    return model


@case()
def minilm_fine_tune(attach):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = hf.AutoModelForSequenceClassification.from_pretrained(name).train()
    model.bert.embeddings.requires_grad_(False)
    tokens = hf.AutoTokenizer.from_pretrained(name)(["a fine film", "a dull play"]).input_ids

    def loss_at(step):
        return model(input_ids=torch.tensor(tokens), labels=torch.tensor([1, 0])).loss

    h.train(attach, model, loss_at, 10, 2e-5)


@case()
def gentle_fine_tune(attach):
    """A trained model goes on at a usual fine-tuning rate; batch noise hides its progress."""
    model = h.gpt2()
    h.warm_up(model, h.next_token(model), 30)
    h.train(attach, model, h.next_token(model), 30, 1e-5)


@case()
def sgd_fine_tune(attach):
    model = trained()
    fit(attach, model, optim.SGD(model.parameters(), 1e-4, 0.9), classify(model, digits()), 60)


@case()
def prompt_at_a_high_rate(attach):
    """Prompt tuning is usually run at a rate of 0.3."""
    gpt = h.gpt2()
    h.warm_up(gpt, h.next_token(gpt), 20)

    def forward(m, x):
        joined = torch.cat([m.prompt.expand(len(x), -1, -1), m.gpt.transformer.wte(x)], 1)
        return m.gpt(inputs_embeds=joined, use_cache=False).logits[:, 4:]

    prompt = nn.Parameter(0.02 * torch.randn(4, 32))
    model = Joined(forward, gpt=gpt.requires_grad_(False), prompt=prompt)
    fit(attach, model, optim.Adam([prompt], 0.3), classify(model, p.text(12), 8), 30)


@case()
def dqn_with_target_net(attach):
    """The loss jumps whenever the target net is brought up to date."""
    online = mlp(4, 2)
    model = nn.ModuleDict({"online": online, "target": copy.deepcopy(online).eval()})

    def loss_at(step):
        if step % 30 == 0:
            model.target.load_state_dict(online.state_dict())
        state = torch.randn(128, 4)
        with torch.no_grad():
            value = 1 + 0.95 * model.target(0.9 * state).amax(1, keepdim=True)
        return F.smooth_l1_loss(online(state), value.expand(-1, 2))

    fit(attach, dict(model.items()), h.adam(online), loss_at, 125)


@case()
def diffusion_timesteps(attach):
    """Float timesteps up to 1,000 pass through a sinusoidal embedding."""

    class Waves(nn.Module):
        def forward(self, t):
            return (t * torch.logspace(0, -4, 16)).sin()

    def forward(m, x, t):
        return m.body(torch.cat([x, m.waves(t)], 1))

    model = Joined(forward, waves=Waves(), body=mlp(80, 64, nn.SiLU))

    def loss_at(step):
        x, t, noise = sample(digits(), step)[0], 1000 * torch.rand(64, 1), torch.randn(64, 64)
        return F.mse_loss(model(x + t / 500 * noise, t), noise)

    h.train(attach, model, loss_at)


@case()
def float_mask_beside_large_logits(attach):
    """A mask of -1e9 is an input of a model that grows confident."""
    model = Joined(lambda m, x, mask: m.body(x) + mask, body=mlp())

    def loss_at(step):
        x, y = sample(digits(), step)
        barred = (torch.rand(64, 10) < 0.2) & (F.one_hot(y, 10) == 0)
        return cross_entropy(model(x, -1e9 * barred), y)

    h.train(attach, model, loss_at, 80, 1e-2)


@case()
def step_decay_to_the_floor(attach):
    model = mlp()
    optimizer = h.adam(model)
    decay = optim.lr_scheduler.MultiStepLR(optimizer, [30, 40, 50, 60], 0.1)
    fit(attach, model, optimizer, classify(model, digits()), 110, decay)


@case()
def curriculum(attach):
    """Harder data comes in at step 50, and is learned."""
    model, (x, y) = mlp(), digits()
    easy, full = classify(model, (x[y < 5], y[y < 5])), classify(model, digits())
    h.train(attach, model, lambda step: (easy if step < 50 else full)(step), 120, 5e-3)


@case()
def loss_term_added(attach):
    model = mlp(64, 74)

    def loss_at(step):
        x, y = sample(digits(), step)
        out = model(x)
        return cross_entropy(out[:, :10], y) + (step >= 50) * F.mse_loss(out[:, 10:], x) * 5

    h.train(attach, model, loss_at, 110, 5e-3)


@case()
def loss_rescaled(attach):
    """Adam makes light of a loss that is weighted anew."""
    model = mlp()
    base = classify(model, digits())
    h.train(attach, model, lambda step: base(step) * (500 if step >= 30 else 1), 90, 1e-3)


@case()
def pruned_midway(attach):
    model = mlp()

    def cut():
        prune.ln_structured(model.fc2, "weight", 0.5, 2, 0)
        prune.custom_from_mask(model.fc2, "bias", model.fc2.weight_mask[:, 0])

    base = classify(model, digits())

    def loss_at(step):
        if step == 50:
            cut()
        return base(step)

    h.train(attach, model, loss_at, 100)


@case()
def batch_norm_on_raw_features(attach):
    model = stack(norm=nn.BatchNorm1d(13), body=mlp(13, 3))
    h.train(attach, model, classify(model, p.wine(raw=True)))


@case()
def sparse_after_long_training(attach):
    model = h.Chain(64, 96, 96, 96, 10, act=F.relu)
    h.train(attach, model, classify(model, digits()), 200, 2e-2)


@case()
def five_steps(attach):
    model = h.ResNet()
    fit(attach, model, optim.SGD(model.parameters(), 0.02, 0.9), h.image_class(model), 5)


@case()
def lbfgs(attach):
    model, (x, y) = mlp(10, 1, nn.Tanh), p.diabetes()
    optimizer = optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    rec = attach(model, optimizer)

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        return loss

    for _ in range(25):
        rec.log(loss=optimizer.step(closure).item())


@case()
def gate_starts_shut(attach):
    """A highway layer's gate is biased towards carrying, as its authors advise."""

    def forward(m, x):
        gate = m.sigmoid(m.gate(x))
        return m.head(gate * m.fc(x).relu() + (1 - gate) * x)

    layers = {"gate": nn.Linear(64, 64), "sigmoid": nn.Sigmoid(), "fc": nn.Linear(64, 64)}
    model = Joined(forward, **layers, head=nn.Linear(64, 10))
    nn.init.constant_(model.gate.bias, -4)
    h.train(attach, model, classify(model, digits()), 60, 5e-3)


@case()
def deep_post_norm(attach):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    body = nn.TransformerEncoder(layer, 8)
    model = stack(embed=nn.Embedding(p.VOCAB, 16), body=body, head=nn.Linear(16, p.VOCAB))
    h.train(attach, model, classify(model, p.text(), 4), 25, 1e-3)


@case()
def faint_first_branch(attach):
    """The first trained layer sits in a branch scaled by 1e-6."""

    def forward(m, x):
        return m.body(x + m.gain * m.branch(x))

    gain = nn.Parameter(torch.full((64,), 1e-6))
    model = Joined(forward, branch=mlp(64, 64, nn.GELU), gain=gain, body=mlp())
    fit(attach, model, optim.SGD(model.parameters(), 0.1), classify(model, digits()), 50)


@case()
def regression_to_large_targets(attach):
    """The output has far to grow, and is still on its way."""
    model, (x, y) = mlp(10, 1), p.diabetes()

    def loss_at(step):
        features, target = sample((x, 150 + 77 * y), step)
        return F.mse_loss(model(features), target)

    h.train(attach, model, loss_at, 70, 4e-3)


@case()
def matrix_factors_from_near_zero(attach):
    def forward(m, users, items):
        return (m.users(users) * m.items(items)).sum(1)

    model = Joined(forward, users=nn.Embedding(50, 8), items=nn.Embedding(50, 8))
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.01)
    ratings = 3 + 0.5 * torch.randn(50, 2) @ torch.randn(2, 50)

    def loss_at(step):
        users, items = torch.randint(50, (2, 256))
        return F.mse_loss(model(users, items), ratings[users, items])

    h.train(attach, model, loss_at, 60, 1e-2)


@case()
def head_polished_last(attach):
    """A last stage polishes the head alone, with the rest frozen."""
    model = mlp()
    base = classify(model, digits())
    h.train(attach, model, h.with_event(base, 40, lambda: model[:4].requires_grad_(False)), 80)


@case()
def warm_up_from_nothing(attach):
    """The first steps of a long linear warm-up."""
    model = mlp()
    optimizer = h.adam(model, 1e-4)
    ramp = optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10_000)
    fit(attach, model, optimizer, classify(model, digits()), 20, ramp)


@case()
def faint_input_then_norm(attach):
    """A norm follows the first layer, so a faint input does no harm."""
    model, (x, y) = p.convnet(), digits()
    model.bn1.eps = 1e-9
    nn.init.zeros_(model.conv1.bias)
    h.train(attach, model, classify(model, (x / 150, y), 32), 40)


@case()
def full_batch_adam_wobbles(attach):
    """Near its minimum, full-batch Adam bursts now and then, and settles again."""
    model, x = mlp(1, 1, nn.Tanh), torch.linspace(-2, 2, 64)[:, None]
    h.train(attach, model, lambda step: F.mse_loss(model(x), (2 * x).sin()), 300, 1e-2)


@case()
def sharp_attention(attach):
    """Retrieval by a low-temperature softmax, whose rows are rightly one-hot."""

    def forward(m, x):
        keys = F.normalize(m.key(x - x.mean(0)), dim=1)
        return m.head(m.softmax(keys @ keys.T / 0.03) @ m.value(x))

    layers = {"key": nn.Linear(64, 32), "softmax": nn.Softmax(1), "value": nn.Linear(64, 32)}
    model = Joined(forward, **layers, head=nn.Linear(32, 10))
    h.train(attach, model, classify(model, digits(), 16), 70, 1e-2)
